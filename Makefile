# Every target sets up what it needs in .venv. PYTHON names the interpreter to start from, whose
# PyTorch is reused if it has one. ARGS goes to pytest or to the benchmarks.
PYTHON ?= python3
ARGS ?=

BIN := .venv/bin
BOOTSTRAP := $(PYTHON) tools/bootstrap.py
# PyTorch looks for ninja on PATH, and scripts outside the root need the in-place build.
ENV := PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}"
RUN := $(ENV) $(BIN)/python
# The warnings of setuptools are about itself.
SETUP := $(RUN) -W ignore setup.py --quiet
# Left out: tests that measure memory or time, that trip an assertion, or that take gigabytes, and
# those of CUDA graphs, whose allocations the sanitizer loses track of.
UNSANITIZED_TESTS := memory or impossible or ten_times or assert or cuda_large \
  or graph_capture or replays
CXX_SOURCES = $(shell find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build wheel demo test test-install sanitize-cpu memcheck racecheck initcheck mutate bench lint format clean
.NOTPARALLEL:

build:
	@$(BOOTSTRAP) build
	@$(SETUP) build_ext --inplace

# These only run the library here, so without a GPU they spare the wait for CUDA.
demo test test-install bench: export GRADOPS_CUDA ?= if-gpu

wheel:
	@$(BOOTSTRAP) install
	@rm -rf build/lib.* build/bdist.*
	@GRADOPS_TAG_VERSION=1 $(SETUP) bdist_wheel
	@ls -t dist/*.whl | head -n 1

# It goes on without the first part where PyG does not import.
demo: build
	@$(BOOTSTRAP) demo
	-@$(RUN) examples/gcn.py
	@$(RUN) examples/gat.py --epochs 200
	@$(RUN) -m benchmarks.demo

test: build
	@$(BOOTSTRAP) test
	$(RUN) -m pytest $(ARGS)

# Builds the last commit four times, and installs each build in a new environment with a PyTorch.
test-install: build
	@$(BOOTSTRAP) test install peers
	GRADOPS_TEST_INSTALL=1 $(RUN) -m pytest tests/integration/test_packaging.py $(ARGS)

sanitize-cpu:
	@$(BOOTSTRAP) test
	$(RUN) tools/altered_builds.py sanitize $(ARGS)

# NCCL probes for kernels with calls that fail. Ours raise if they fail.
memcheck: CHECK := --kernel-name kns=gradops --padding 512 --report-api-errors no
racecheck: CHECK := --kernel-name kns=gradops
# Under this tool, cuBLAS faults on some small 16-bit products by itself.
racecheck: UNSANITIZED_TESTS += or (linear_head and float16)
# Its time grows with the square of a cluster's threads, to three seconds for one launch.
racecheck: THRESHOLDS := --threshold most_cluster_blocks=4 --threshold row_round_threads=256
# It must follow PyTorch's kernels too, to know what they wrote.
initcheck: CHECK := --suppressions tools/initcheck_suppressions.xml
# Compiled autograd clones an empty tensor for each gradient that it accumulates.
initcheck: UNSANITIZED_TESTS += or compiled_autograd
# Stock's product of two CSR tensors copies the offsets of an empty result as it resizes them.
initcheck: UNSANITIZED_TESTS += or sparse_csr-mul

# This allocator gives every tensor bounds of its own, and is quicker than no caching at all.
ALLOCATOR := cudaMallocAsync
# Host backtraces leak Python frames. The autograd nodes that those keep alive break graph capture.
memcheck racecheck initcheck: build
	@$(BOOTSTRAP) test
	PYTORCH_CUDA_ALLOC_CONF=backend:$(ALLOCATOR) $(ENV) compute-sanitizer --tool $@ $(CHECK) \
	  --error-exitcode 1 --show-backtrace device --max-connections 64 \
	  $(BIN)/python -m pytest -k "cuda and not ($(UNSANITIZED_TESTS))" $(THRESHOLDS) $(ARGS)

mutate:
	@$(BOOTSTRAP) test
	$(RUN) tools/altered_builds.py mutate $(ARGS)

bench: build
	@$(BOOTSTRAP) peers plot
	$(RUN) -m benchmarks $(ARGS)

lint:
	@$(BOOTSTRAP) lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy torch_gradops benchmarks examples tools setup.py
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python tools/tidy.py

format:
	@$(BOOTSTRAP) lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# Keeps .venv, which is slow to make again.
clean:
	rm -rf build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
	find torch_gradops \( -name '*.so' -o -name _build.json \) -delete
	find . -name .venv -prune -o -name __pycache__ -prune -exec rm -rf {} +
