"""A graph's file gives that graph in every form that people save, or a message with the cause."""

import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, run_python

# The benchmarks and the examples are not installed.
sys.path.append(str(ROOT))

from benchmarks.harness.case import Settings  # noqa: E402
from benchmarks.inputs.files import GraphFileError, file_pattern, graph_files  # noqa: E402
from benchmarks.suites.catalog import list_cases  # noqa: E402
from examples.graph_file import load_arrays  # noqa: E402

# It is square but not symmetric, so that its transpose would load too.
ROWS, COLS = [0, 0, 1, 3, 3], [1, 3, 2, 0, 2]
CSR = {"indptr": np.array([0, 2, 3, 3, 5]), "indices": np.array(COLS), "shape": np.array([4, 4])}
BANNER = "%%MatrixMarket matrix coordinate pattern general\n"
ENTRIES = "1 2\n1 4\n2 3\n4 1\n4 3\n"
MTX = f"{BANNER}% by Zoë\n4 4 5\n{ENTRIES}"
DENSE_TRIANGLE = "%%MatrixMarket matrix array real symmetric\n\n3 3\n0\n0\n1\n1\n0\n0\n"
CLEAN = {
    "indptr": CSR["indptr"],
    "indices": CSR["indices"],
    "x_indptr": np.array([0, 1, 2, 4, 5]),
    "x_indices": np.array([0, 2, 0, 1, 2]),
    "x_data": np.array([1, 2, 3, 4, 5], np.float32),
    "x_shape": np.array([4, 3]),
    "y": np.array([1, 2, 0, 1]),
    "train_mask": np.array([True, True, False, False]),
    "val_mask": np.array([False, False, True, False]),
    "test_mask": np.array([False, False, False, True]),
}
FORMATS = ["csr", "csc", "coo", "bsr", "dia"]


@pytest.fixture
def sparse():
    return pytest.importorskip("scipy.sparse")


@pytest.fixture
def npz(tmp_path):
    def save(arrays):
        np.savez(tmp_path / "graph.npz", **{k: v for k, v in arrays.items() if v is not None})
        return tmp_path / "graph.npz"

    return save


@pytest.fixture
def mtx(sparse, tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "graph.mtx").write_bytes(text.encode(encoding))
        return tmp_path / "graph.mtx"

    return save


def saved_by_scipy(sparse, folder, format):
    matrix = sparse.coo_array(([1.0] * 5, (ROWS, COLS)), shape=(4, 4))
    matrix = matrix.tobsr((2, 2)) if format == "bsr" else matrix.asformat(format)
    sparse.save_npz(folder / "scipy.npz", matrix)
    return folder / "scipy.npz"


def entries(path):
    return file_pattern(path, torch.device("cpu")).indices.tolist()


def assert_is_clean(arrays):
    torch.testing.assert_close(arrays, {k: torch.from_numpy(v) for k, v in CLEAN.items()})


@pytest.mark.parametrize("format", FORMATS)
def test_a_benchmark_graph_in_each_of_scipys_formats(sparse, tmp_path, format):
    assert entries(saved_by_scipy(sparse, tmp_path, format)) == [ROWS, COLS]


@pytest.mark.parametrize("form", [np.copy, np.float64, np.vstack])
def test_a_benchmark_graph_as_plain_csr_arrays(sparse, npz, form):
    assert entries(npz({key: form(array) for key, array in CSR.items()})) == [ROWS, COLS]


@pytest.mark.parametrize("suite", ["cpu", "gpu"])
def test_each_suite_has_cases_for_a_users_graph(mtx, suite):
    settings = Settings.for_device("cpu", suite=suite, graphs=mtx(MTX).parent)
    assert list_cases(settings, ["/graph/"])


def test_a_benchmark_graph_with_more_cells_than_int32_counts(mtx):
    assert entries(mtx(f"{BANNER}70000 70000 1\n70000 69999\n")) == [[69999], [69998]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": None}, "shape is not a file"),
        ({"shape": np.array(4)}, "shape must count the rows and columns"),
        ({"indices": CSR["indices"] / 2}, "indices must hold whole numbers"),
        ({"indices": CSR["indices"] > 1}, "indices must hold whole numbers.*bool"),
        ({"indices": CSR["indices"] + 1}, "< 4"),
        ({"indices": CSR["indices"] - 1}, ">= 0"),
        ({"indptr": CSR["indptr"] + 1}, "start with 0"),
        ({"indptr": np.array([0, 3, 2, 3, 5])}, "non-decreasing"),
        ({"indptr": np.array([0, 2, 3, 3, 4])}, "indptr ends before"),
        ({"indptr": np.array([0, 2, 3, 5])}, "pointer size"),
    ],
)
def test_bad_arrays_of_a_benchmark_graph(sparse, npz, change, cause):
    with pytest.raises(GraphFileError, match=f"graph.npz.*{cause}"):
        entries(npz(CSR | change))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (MTX, "utf-8"),
        (MTX, "utf-8-sig"),
        (MTX.replace("\n", "\r\n"), "cp1252"),
        (MTX.rstrip(), "utf-8"),
        (f"\n{MTX}", "utf-8"),
        (MTX.replace("pattern", "real").replace(ENTRIES, ENTRIES.replace("\n", " 0.5\n")), "utf-8"),
        (
            BANNER.replace("coordinate pattern", "array integer")
            + "4 4\n"
            + "\n".join("0001100001011000"),
            "utf-8",
        ),
    ],
)
def test_matrix_market(mtx, text, encoding):
    assert entries(mtx(text, encoding)) == [ROWS, COLS]


@pytest.mark.parametrize(
    "text", [BANNER.replace("general", "symmetric") + "3 3 2\n2 2\n3 1\n", DENSE_TRIANGLE]
)
def test_a_symmetric_matrix_market_file_gives_both_triangles(mtx, text):
    assert entries(mtx(text)) == [[0, 1, 2], [2, 1, 0]]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        (MTX.removesuffix("4 3\n"), "utf-8", "Truncated"),
        (DENSE_TRIANGLE.removesuffix("0\n"), "utf-8", "Truncated"),
        (MTX + "3 3\n", "utf-8", "Too many lines"),
        (MTX.replace("4 1", "3 0"), "utf-8", "Line 7.*out of bounds.*count from 1"),
        (MTX.removeprefix(BANNER), "utf-8", "Missing banner"),
        (MTX, "utf-16", "UTF-8"),
        (f"{BANNER}4 4 0\n", "utf-8", "0 entries"),
    ],
)
def test_bad_matrix_market(mtx, text, encoding, cause):
    with pytest.raises(GraphFileError, match=f"graph.mtx.*{cause}"):
        entries(mtx(text, encoding))


def test_the_graphs_of_a_folder(tmp_path):
    (tmp_path / "._a.mtx").touch()
    with pytest.raises(GraphFileError, match="holds no .mtx or .npz"):
        graph_files(tmp_path)
    (tmp_path / "a.MTX").touch()
    assert graph_files(tmp_path) == [tmp_path / "a.MTX"]
    (tmp_path / "a.npz").touch()
    with pytest.raises(GraphFileError, match="2 graphs that are named a"):
        graph_files(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"train_mask": np.array([1, 0]), "val_mask": np.array([2]), "test_mask": np.array(3)},
        {"train_mask": np.array([1.0, 1.0, 0.0, 0.0])},
        {key: array[:, None] for key, array in CLEAN.items()},
        {key: array[None].astype(">f8") for key, array in CLEAN.items()},
        {key: array.astype(np.uint16) for key, array in CLEAN.items()},
        {"y": CLEAN["y"] + 1},
        {"y": np.eye(3)[CLEAN["y"]]},
        {"y": np.array(["b", "c", "a", "b"])},
        {"indptr": np.array([0, 3, 4, 4, 6]), "indices": np.array([3, 1, 3, 2, 0, 2])},
        {
            "x_indptr": np.array([0, 1, 3, 5, 6]),
            "x_indices": np.array([0, 2, 2, 1, 0, 2]),
            "x_data": np.array([1, 1, 1, 4, 3, 5]),
        },
    ],
)
def test_the_examples_read_each_form(npz, change):
    assert_is_clean(load_arrays(npz(CLEAN | change)))


@pytest.mark.parametrize("format", FORMATS)
def test_the_examples_read_an_adjacency_that_scipy_saved(sparse, tmp_path, npz, format):
    adjacency = dict(np.load(saved_by_scipy(sparse, tmp_path, format)))
    assert_is_clean(load_arrays(npz(CLEAN | {"indptr": None, "indices": None} | adjacency)))


def test_the_examples_take_a_stored_zero_for_no_edge(sparse, tmp_path, npz):
    matrix = sparse.coo_array(([1.0] * 5 + [0.0], ([*ROWS, 2], [*COLS, 2])), shape=(4, 4))
    sparse.save_npz(tmp_path / "scipy.npz", matrix.tocsr())
    assert_is_clean(load_arrays(npz(CLEAN | dict(np.load(tmp_path / "scipy.npz")))))


def test_the_examples_refuse_an_adjacency_whose_offsets_end_early(sparse, tmp_path, npz):
    adjacency = dict(np.load(saved_by_scipy(sparse, tmp_path, "csr")))
    with pytest.raises(ValueError, match="indptr ends before"):
        load_arrays(npz(CLEAN | adjacency | {"indptr": np.array([0, 2, 3, 3, 4])}))


@pytest.mark.parametrize("missing", [-1, np.nan])
def test_a_node_in_no_split_needs_no_label(npz, missing):
    change = {"y": np.array([1, missing, 0, 1]), "train_mask": np.array([0])}
    assert load_arrays(npz(CLEAN | change))["y"].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y": None}, "lacks the arrays y"),
        ({"indices": CLEAN["indices"] + 1}, "indptr and indices must be a 4 x 4.*4 at position 1"),
        ({"indices": CLEAN["indices"] - 1}, "indptr and indices.*-1 at position 3"),
        ({"indices": CLEAN["indices"] / 2}, "indices must hold whole numbers"),
        ({"indices": CLEAN["indices"] > 1}, "indices must hold whole numbers.*bool"),
        ({"indptr": CLEAN["indptr"][:-1]}, "indptr and indices.*4 nodes, but it has 3 rows"),
        ({"x_indices": CLEAN["x_indices"] + 1}, "x_indptr and x_indices must be a 4 x 3"),
        ({"x_data": CLEAN["x_data"][1:]}, "x_data must hold"),
        ({"x_data": CLEAN["x_data"] * np.nan}, "x_data must hold numbers that are finite"),
        ({"x_data": np.full(5, 1e40)}, "finite in float32"),
        ({"y": np.array(["b", "", "a", "b"])}, "node 1 is in a split, but its y is ''"),
        ({"y": CLEAN["y"].astype(object)}, "save y as an array of numbers or of str"),
        ({"test_mask": np.array([1, 3])}, "node 1 is in both train_mask and test_mask"),
        ({"x_shape": np.array([4])}, "x_shape must count"),
        ({"y": CLEAN["y"][1:]}, "y has 3 labels"),
        ({"y": CLEAN["y"] - 1}, "node 2 is in a split, but its y is -1"),
        ({"y": CLEAN["y"] / 2}, "y must hold whole numbers"),
        ({"y": np.ones((4, 3))}, "not one-hot"),
        ({"train_mask": np.array([True, False])}, "train_mask must hold a 0 or 1 for each of 4"),
        ({"train_mask": np.array([1, 1, 0])}, "train_mask must hold a 0 or 1"),
        ({"train_mask": np.ones((4, 2), bool)}, "train_mask must be a vector"),
        ({"val_mask": np.zeros(4, bool)}, "val_mask selects no node"),
        ({"test_mask": np.array([4])}, "test_mask names node 4"),
    ],
)
def test_the_examples_name_what_is_wrong(npz, change, cause):
    with pytest.raises(ValueError, match=f"graph.npz.*{cause}"):
        load_arrays(npz(CLEAN | change))


@pytest.mark.parametrize("read", [entries, load_arrays])
@pytest.mark.parametrize("kept_bytes", [0, 300])
def test_an_npz_file_that_is_cut_short(sparse, npz, read, kept_bytes):
    path = npz(CLEAN | CSR)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match="graph.npz.*not a zip file"):
        read(path)


@pytest.mark.parametrize(
    ("package", "command", "cause"),
    [
        ("numpy", "examples/gat.py --graph FILE", "not an .npz file"),
        ("torch_geometric", "examples/gcn.py --graph FILE", "not an .npz file"),
        ("transformers", "examples/fine_tune_lm.py --text FILE", "as UTF-8 text"),
        ("scipy", "-m benchmarks --suite gpu --list --graphs FOLDER", "Missing banner"),
    ],
)
def test_a_command_stops_without_a_traceback(tmp_path, monkeypatch, package, command, cause):
    pytest.importorskip(package)
    monkeypatch.chdir(ROOT)
    paths = {"FILE": tmp_path / "graph.mtx", "FOLDER": tmp_path}
    paths["FILE"].write_text(MTX, encoding="utf-16")
    result = run_python(*(paths.get(word, word) for word in command.split()))
    assert result.returncode == 2 and cause in result.stderr, result.stderr
