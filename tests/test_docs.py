"""The docs' code runs, their links lead somewhere, and the reference is current."""

import re
import runpy
from pathlib import Path

import pytest

from hookcore.conformance._fixtures import dot_trainer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [it for it in PAGES if BLOCK.search(it.read_text())], ids=lambda it: it.name
)
def test_code_runs(page, tmp_path, monkeypatch):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [it for it in targets if not (page.parent / it).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [it.name for it in PAGES[2:] if f"(docs/{it.name})" not in readme] == []


def test_the_site_lists_every_page():
    site = runpy.run_path(str(ROOT / "docs" / "make_site.py"))
    pages = {name for name, _ in site["pages"]() if not name.startswith("examples/")}
    assert set(re.findall(r"[\w./-]+\.md", (ROOT / "mkdocs.yml").read_text())) == pages


def test_the_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["reference"]()
    assert reference == (ROOT / "docs" / "api.md").read_text(), "Run `make api`."


def test_every_public_attribute_of_the_trainer_is_in_the_manual(any_kit):
    trainer = dot_trainer(any_kit)
    manual = "".join(it.read_text() for it in PAGES if it.name != "api.md")
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", manual))))
    assert {name for name in dir(trainer) if not name.startswith("_")} - named == set()
