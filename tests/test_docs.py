"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import re
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md")))}


def examples(page):
    """The page's python blocks as one program, with the page's line numbers."""
    pieces = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```)", page.read_text(encoding="utf-8"))
    return "".join(piece if index % 2 else "\n" * piece.count("\n") for index, piece in enumerate(pieces))


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples(page).strip()])
def test_examples_run(name, fresh_python):
    code = examples(PAGES[name])
    if re.search(r"(?m)^(import|from) .*\btorch\b", code) and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    fresh_python(code, HF_HUB_OFFLINE="1", MPLBACKEND="Agg")


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", PAGES[name].read_text(encoding="utf-8"))
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


@pytest.mark.parametrize(("name", "says"), [("quickstart", "agree"), ("search_embeddings", "row 200,007")])
def test_example_programs_run(name, says, fresh_python):
    path = PROJECT / "examples" / f"{name}.py"
    assert says in fresh_python(f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')")
