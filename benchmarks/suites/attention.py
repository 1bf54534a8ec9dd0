"""Sparse attention, the products that it is made of, and a network that trains with it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks.harness.case import NO_TARGET, Baseline, Case, Problem, Settings, Target, dtype_name
from benchmarks.harness.peers import is_installed
from benchmarks.inputs.edges import file_edges, generated_edges, window_edges
from benchmarks.inputs.files import file_entries, graph_files
from benchmarks.inputs.patterns import generated_pattern
from benchmarks.problems import attention, patched, products, training
from benchmarks.problems.attention import DOT, GAT, GATV2, PLAIN, Variant
from benchmarks.problems.sparse import PatternSource
from benchmarks.suites.shares import released_share

# Heads and widths that are compared with the usual 8 of 32.
OTHER_SHAPES = ((4, 64), (2, 128), (16, 16), (8, 8), (4, 16))
# Widths that are compared with the next power of two.
WIDTHS_BELOW = {32: (24, 28), 64: (40, 48), 128: (96,)}
PEERS = ("eager", "compiled")
GRAPH_MIN_ENTRIES = 100_000
WINDOW_TOKENS, WINDOW_REACH = (2048, 8192), 256
CPU_SHRINK = 16
CPU_GRAPH = "musae_github"
DEG32_ENTRIES = 1 << 23


def _name(op: str, graph: str, dtype: torch.dtype, variant: Variant = PLAIN) -> str:
    return "/".join(filter(None, ("attention", op, graph, variant.name, dtype_name(dtype))))


def _case(
    settings: Settings,
    graph: str,
    source: attention.EdgeSource,
    dtype: torch.dtype,
    op: str,
    peers: tuple[str, ...] = (),
    variant: Variant = PLAIN,
    baseline: str | None = None,
) -> Case:
    build = partial(attention.forward_backward, settings, op, source, dtype, variant)
    target = Target(baseline=Baseline(baseline)) if baseline else NO_TARGET
    return Case(_name(op, graph, dtype, variant), build, target, peers)


def _score_cases(
    settings: Settings, graph: str, source: attention.EdgeSource, dtype: torch.dtype
) -> Iterator[Case]:
    case = partial(_case, settings, graph, source, dtype)
    full = dtype == torch.float32
    peers = PEERS if full else ("eager",)
    dot = _name(DOT, graph, dtype)
    yield case(DOT, peers)
    yield case(GAT, peers, baseline=dot)
    gatv2 = case(GATV2, ("eager",), baseline=dot)
    yield replace(gatv2, peers_on_request=("compiled",) if full else ())


def _variant_cases(
    settings: Settings, graph: str, source: attention.EdgeSource, dtype: torch.dtype
) -> Iterator[Case]:
    """Each is compared with another case of ours, which comes before it."""

    def case(op: str, variant: Variant, base: Variant = PLAIN) -> Case:
        baseline = _name(op, graph, dtype, base)
        return _case(settings, graph, source, dtype, op, variant=variant, baseline=baseline)

    for heads, width in OTHER_SHAPES:
        yield case(DOT, Variant(heads, width))
    for power, widths in WIDTHS_BELOW.items():
        base = Variant(width=power)
        if base != PLAIN:
            yield _case(settings, graph, source, dtype, DOT, variant=base)
        for width in widths:
            yield case(DOT, Variant(width=width), base)
    for op in (DOT, GAT, GATV2):
        yield case(op, Variant(option="dropout"))
    for op in (DOT, GAT):
        yield case(op, Variant(option="bias"))
    for op in (DOT, GATV2):
        yield case(op, Variant(option="edge"))


def _product_cases(settings: Settings) -> Iterator[Case]:
    shrink, device = settings.shrink, settings.device
    sources: dict[str, PatternSource] = {
        # A CSR tensor may not repeat a pair.
        "skewed": lambda: generated_edges("skewed", shrink, device).coalesced(),
        "deg32": partial(generated_pattern, "deg32", max(DEG32_ENTRIES // shrink, 64), device),
    }
    both = ("cusparse", "cusparse_deterministic") if device.type == "cuda" else ("cusparse",)

    def case(name: str, build: Callable[[], Problem], peers: tuple[str, ...]) -> Case:
        name = f"product/{name}/float32"
        return Case(name, build, released_share(name), peers)

    for name, source in sources.items():
        product = partial(products.matrix_product, settings, source)
        yield case(f"spmv/{name}", partial(product, None, True), both)
        yield case(f"mv/{name}", partial(product, None), both)
        for width in (32, 256):
            yield case(f"mm/{name}/{width}", partial(product, width), both)
            step = partial(products.mm_forward_backward, settings, source, width)
            yield case(f"mm_step/{name}/{width}", step, ("eager",))
    shapes = [*itertools.product(sources, [1], [32, 256]), ("skewed", 8, 32)]
    for (op, peers), (name, heads, width) in itertools.product(
        ((products.spmm, both), (products.sddmm, ("cusparse",))), shapes
    ):
        build = partial(op, settings, sources[name], heads, width)
        yield case(f"{op.__name__}/{name}/{heads}x{width}", build, peers)


def _training_cases(settings: Settings) -> Iterator[Case]:
    tasks = {
        path.stem: partial(training.cora_task, settings, path)
        for path in graph_files(settings.graphs)
        if path.name == "cora.npz"
    }
    tasks["skewed"] = partial(training.generated_task, settings)
    for name, task in tasks.items():
        build = partial(training.gat, task)
        yield Case(f"training/gat/{name}/float32", build, NO_TARGET, ("pyg_gatconv",))


def _patch_cases(settings: Settings, shrink: int) -> Iterator[Case]:
    # Our side is PyG's layer too.
    if not is_installed(patched.PEER):
        return
    for layer, width in itertools.product(("GATConv", "TransformerConv"), (8, 32)):
        yield Case(
            f"patch/{layer}/skewed/{patched.HEADS}x{width}/float32",
            partial(patched.pyg_layer, settings, layer, width, shrink),
            Target(peer_ratios={patched.PEER: 1.0}),
            (patched.PEER,),
        )


def gpu_cases(settings: Settings, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
    def generated(name: str) -> attention.EdgeSource:
        return partial(generated_edges, name, settings.shrink, settings.device)

    graphs = {"skewed": generated("skewed")}
    for path in graph_files(settings.graphs):
        if file_entries(path) > GRAPH_MIN_ENTRIES:
            graphs[path.stem] = partial(file_edges, path, settings.device)
    usual = (torch.float32, torch.bfloat16)
    for (name, source), dtype in itertools.product(graphs.items(), usual):
        yield from _score_cases(settings, name, source, dtype)
    if torch.float16 in dtypes:
        for op in (DOT, GAT):
            yield _case(settings, "skewed", graphs["skewed"], torch.float16, op, ("eager",))
    for name, op in itertools.product(("star_row", "star_column"), (DOT, GAT, GATV2)):
        yield _case(settings, name, generated(name), torch.float32, op)
    for tokens in WINDOW_TOKENS:
        size = max(tokens // settings.shrink, 8)
        window = partial(window_edges, size, WINDOW_REACH, settings.device)
        yield _case(settings, f"window{tokens}", window, torch.bfloat16, DOT, ("dense",))
    for (name, source), dtype in itertools.product(graphs.items(), usual):
        yield from _variant_cases(settings, name, source, dtype)
    yield from _product_cases(settings)
    yield from _training_cases(settings)
    yield from _patch_cases(settings, settings.shrink)


def cpu_cases(settings: Settings) -> Iterator[Case]:
    shrink = CPU_SHRINK * settings.shrink
    sources = {"skewed": partial(generated_edges, "skewed", shrink, settings.device)}
    for path in graph_files(settings.graphs):
        if path.stem == CPU_GRAPH:
            sources[path.stem] = partial(file_edges, path, settings.device)
    for (name, source), op in itertools.product(sources.items(), (DOT, GAT, GATV2)):
        yield _case(settings, name, source, torch.float32, op, ("eager",))
    # The layers hold several tensors of every edge's features.
    yield from _patch_cases(settings, 4 * shrink)
