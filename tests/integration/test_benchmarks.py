"""The benchmark page shows what the results files hold, and the harness runs."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT

# The benchmarks are not installed. Last, so that an installed torch_gradops still comes first.
sys.path.append(str(ROOT))

from benchmarks import Case, Settings, Target, list_cases  # noqa: E402
from benchmarks.harness.case import Baseline  # noqa: E402
from benchmarks.harness.verdict import judged  # noqa: E402
from benchmarks.reporting import tables  # noqa: E402
from benchmarks.reporting.descriptions import describe  # noqa: E402
from benchmarks.suites.recorded import SUITES, device_kind, suite_of  # noqa: E402

PAGE = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def files():
    return tables.load(sorted((ROOT / "benchmarks" / "results").glob("*.json")))


def test_the_page_shows_the_results(files):
    assert tables.rewritten(PAGE, files) == PAGE, "run `python -m benchmarks.publish`"
    markers = list(tables.RESULTS.finditer(PAGE))
    assert len(markers) == PAGE.count("<!-- results")
    assert [m["cases"] for m in markers if m[0].count("\n|") < 3] == []


def test_each_suite_has_its_file(files):
    assert set(files) == set(SUITES)
    for suite, file in files.items():
        assert file["run"]["commit"]
        assert {suite_of(row["name"], device_kind(suite)) for row in file["rows"]} == {suite}


def test_every_recorded_case_can_be_put_into_words(files):
    names = [row["name"] for file in files.values() for row in file["rows"]]
    for kind in ("gpu", "cpu"):
        cases = list_cases(Settings.for_device("cpu", suite=kind))
        names += [case.name for case in cases if suite_of(case.name, kind)]
    assert len(set(map(describe, names))) == len(set(names))
    assert describe("passing/sizes/GINConv/16/3000_30000/float32") == (
        "a converted `GINConv` of width 16 on 3,000 nodes and 30,000 edges, float32"
    )


def test_a_table_gives_the_speed_up_over_the_fastest_peer_of_that_name():
    peers = {"eager": {"median_us": 100}, "pyg_ptr": {"median_us": 1500}}
    peers |= {"pyg_index": {"median_us": 750}, "pyg_gatconv": {"failure": "out of memory"}}
    row = {"status": "MISS", "ours": {"median_us": 250}, "peers": peers}
    table = tables.table({"a/float32": row}, "a/(?P<row>.*)", ["time", "pyg", "best"])
    assert table.splitlines()[::2] == [
        "|  | time | vs PyG | speed-up |",
        "| fp32 | 0.25 ms | 3.00× | 0.40× |",
    ]


def test_a_cell_of_several_cases_gives_their_median_and_range() -> None:
    def row(time: int) -> dict[str, object]:
        peers = {"eager": {"median_us": 60, "peak_bytes": 800}}
        return {"status": "PASS", "ours": {"median_us": time, "peak_bytes": 100}, "peers": peers}

    rows = {f"a/{time}": row(time) for time in (20, 120, 30)}
    table = tables.table(rows, "(?P<row>a)/.*", ["eager", "eager saving"])
    assert table.splitlines()[2] == "| a | 2.00× (0.50–3.00) | 8.00× |"


def test_a_suite_that_a_peer_wins_in_shows_its_worst_case() -> None:
    ratios = {"softmax": 0.9, "trunc": 0.5, "mv": 0.95, "mm": None}
    rows = [
        {"name": f"small/{name}/4x8/float32", "ratio": ratio, "best_peer": "eager"}
        for name, ratio in ratios.items()
    ]
    table = tables.slower({"cpu_small": {"rows": rows}, "gpu_small": {"rows": rows[2:]}})
    assert table.splitlines()[2:] == [
        "| `cpu_small` | 2/3 | `trunc` on 4 × 8, fp32 | 0.50× eager |"
    ]


def test_filling_an_empty_table_keeps_the_text_after_it() -> None:
    page = "".join(f"<!-- {name} -->\n<!-- end -->\nkept\n" for name in ("slower", "machines") * 2)
    assert tables.rewritten(page, {}).count("kept") == 4


def test_a_shrunken_run_records_each_suite(tmp_path):
    cases = {
        "cpu_dense": "dense/softmax_grad/4096x1024:1/float32",
        "cpu_sparse": "sparse/grad/csr/deg4/h8/float32",
        "cpu_attention": "attention/gat_attention/skewed/float32",
    }
    options = ["--record", ",".join(cases), "--into", tmp_path, "--commit", "abc1234"]
    options += ["--filter", "|".join(cases.values()), "--shrink=256", "--repeats=9", "--peers=none"]
    subprocess.run([sys.executable, "-m", "benchmarks", *options], cwd=ROOT, check=True)
    for suite, case in cases.items():
        file = json.loads((tmp_path / f"{suite}.json").read_text())
        assert file["run"]["commit"] == "abc1234"
        assert [row["name"] for row in file["rows"]] == [case]
        assert 0 < file["rows"][0]["ours"]["error"] < 1e-5


@pytest.mark.parametrize("variant", ["dropout", "bias", "8x28"])
def test_the_attention_check_notices_each_wrong_result(variant):
    settings = Settings.for_device("cpu", suite="gpu", shrink=1024)
    (case,) = list_cases(settings, [f"^attention/sparse_attention/skewed/{variant}/float32"])
    problem = case.prepare()
    results = problem.ours()
    assert problem.error(results) < 1e-5
    for i, result in enumerate(results):
        assert problem.error([*results[:i], 1.01 * result, *results[i + 1 :]]) > 1e-4


@pytest.mark.parametrize(
    ("target", "status", "unchecked"),
    [
        (Target(), "MEASURED", 0),
        (Target(baseline=Baseline("plain")), "MEASURED", 0),
        (Target(80, most_us=20, peer_ratios={"eager": 0.5}, peak_bytes=100), "PASS", 0),
        (Target(baseline=Baseline("plain", 1.5), peer_memory_ratios={"eager": 3}), "PASS", 0),
        (Target(peer_ratios={"liger": 9, "trl": 9}), "PASS", 2),
        (Target(81), "MISS", 0),
        (Target(most_us=19), "MISS", 0),
        (Target(peer_ratios={"eager": 0.51}), "MISS", 0),
        (Target(peak_bytes=99), "MISS", 0),
        (Target(peer_memory_ratios={"eager": 3.1}), "MISS", 0),
        (Target(baseline=Baseline("plain", 1.4)), "MISS", 0),
    ],
)
def test_only_a_stated_condition_can_be_missed(target, status, unchecked):
    peers = {"eager": {"median_us": 10, "peak_bytes": 300}, "liger": {"failure": "out of memory"}}
    row = {"status": "MEASURED", "percent": 80, "of_baseline": 1.5, "peers": peers}
    row["ours"] = {"median_us": 20, "peak_bytes": 100}
    verdict = judged(row, target)
    assert (verdict["status"], len(verdict["unchecked"])) == (status, unchecked)
    assert judged(row | {"status": "WRONG"}, target)["status"] == "WRONG"


def test_a_target_names_only_peers_that_run():
    for suite in ("gpu", "cpu"):
        for case in list_cases(Settings.for_device("cpu", suite=suite)):
            named = {*case.target.peer_ratios, *case.target.peer_memory_ratios}
            assert named <= set(case.peers), case.name


@pytest.mark.parametrize(
    "lengths", ["uniform7/48000000", "powerlaw32", "uniform100/600000", "star"]
)
def test_the_segment_cases_are_right(lengths):
    settings = Settings.for_device("cpu", suite="gpu", shrink=1024)
    cases = list_cases(settings, [f"^segments/.*/{lengths}/"], dtypes=["float32"])
    assert len(cases) == 6
    for problem in map(Case.prepare, cases):
        assert problem.error(problem.ours()) < 1e-5
