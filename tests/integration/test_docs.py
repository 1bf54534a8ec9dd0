"""The manual's code runs, its links resolve, and it mentions every public name."""

import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from helpers import ROOT

import torch_gradops

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
MOST_WORDS = 20_000


def python_blocks() -> Iterator[object]:
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        blocks = (block for block in FENCE.finditer(text) if block["language"] == "python")
        for number, block in enumerate(blocks, start=1):
            # So that a traceback gives the page's own line numbers.
            padding = "\n" * text.count("\n", 0, block.start("code"))
            yield pytest.param(page, padding + dedent(block["code"]), id=f"{page.stem}-{number}")


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize(("page", "code"), list(python_blocks()))
def test_code_runs(
    page: Path,
    code: str,
    request: pytest.FixtureRequest,
    monkeypatch: pytest.MonkeyPatch,
    tmp_path: Path,
) -> None:
    if "torch_geometric" in code or "torch_gradops.nn" in code:
        request.getfixturevalue("pyg")
    if "transformers" in code:
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})


def test_every_python_block_is_found() -> None:
    fences = sum(page.read_text(encoding="utf-8").count("```python") for page in PAGES)
    assert len(list(python_blocks())) == fences > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page: Path) -> None:
    links = re.findall(r"\]\(([^\s)]+)", re.sub(r"`[^`]*`", "", prose(page)))
    relative = [link for link in links if not re.match(r"\w+:", link)]
    assert [link for link in relative if not resolves(page, link)] == []


def test_the_manual_stays_short() -> None:
    """Words are counted as `wc -w` counts them, so code and the bars of tables count too."""
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) <= MOST_WORDS


def test_every_public_name_is_documented() -> None:
    qualified = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    operators = {name for space, _, name in qualified if space == "gradops" and name[0] != "_"}
    assert "softmax_grad" in operators
    public = {*torch_gradops.__all__, *torch_gradops.functions.__all__, *operators}
    # Only as code: "values" and "patch" are ordinary words too.
    spans = (span for page in PAGES for span in re.findall(r"`([^`]+)`", prose(page)))
    assert public - set(re.findall(r"\w+", " ".join(spans))) == set()
