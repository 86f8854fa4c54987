"""Runs the examples and every Python block of the manual, and checks the output that it shows."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

import pointfit as pf

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = sorted((ROOT / "examples").glob("*.py"))
BLOCK = re.compile(r"^```(python|output)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


def name_of(path):
    return path.name


@pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
def test_example_holds_its_claim(script, tmp_path):
    runpy.run_path(shutil.copy(script, tmp_path), run_name="__main__")
    assert ("savefig" in text_of(script)) == any(tmp_path.glob("output/*.png"))
    assert f"examples/{script.name}" in text_of(ROOT / "docs" / "examples.md")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text_of(p))], ids=name_of)
def test_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    """An `output` block is what the Python block before it prints."""
    monkeypatch.chdir(tmp_path)
    text, namespace, printed = text_of(page), {"__name__": "__main__"}, ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            padding = "\n" * text.count(
                "\n", 0, block.start(2)
            )  # so a traceback has the right line
            exec(compile(padding + block[2], str(page), "exec"), namespace)
            printed = capsys.readouterr().out
        else:
            assert printed.split() == block[2].split()


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[#)]", text_of(page)):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
        assert page == PAGES[0] or f"(docs/{page.name})" in text_of(PAGES[0])


def test_every_kind_of_finding_is_explained():
    source = "".join(map(text_of, Path(pf.__file__).parent.rglob("*.py")))
    kinds = set(re.findall(r'Finding\(\s*"(\w+)"', source))
    assert "boundary" in kinds
    assert [k for k in kinds if f"| `{k}` |" not in text_of(ROOT / "docs" / "verdicts.md")] == []


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["page"]()
    assert page == text_of(ROOT / "docs" / "api.md"), "Run `uv run python docs/build_api.py`."
