"""Copies the manual to build/docs, from which `make docs` builds the site.

The pages are written to be read in the repository. The copy also has the README, the examples and
a page of docstrings for each module in api.md, and its links lead to those.
"""

import os
import re
import shutil
from pathlib import Path

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
COPY = ROOT / "build" / "docs"
TOP_PAGES = {
    "index.md": ROOT / "README.md",
    "CHANGELOG.md": ROOT / "CHANGELOG.md",
    "CONTRIBUTING.md": ROOT / "CONTRIBUTING.md",
}
EXAMPLES = {f"examples/{it.stem}.md": it for it in sorted(ROOT.glob("examples/*.py"))}
PAGE_OF = {path: page for page, path in (TOP_PAGES | EXAMPLES).items()}
PAGE_OF[ROOT / "examples"] = "examples/index.md"

# Code is matched first, so that what looks like a link inside it stays as it is.
CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`\n]*`|\[(?P<text>[^\[\]]*)\]\((?!https?:)(?P<path>[^)#]+)(?P<anchor>[^)]*)\)",
    re.MULTILINE | re.DOTALL,
)
API_ENTRY = re.compile(r"^- `(\w+)([^`]*)`", re.MULTILINE)


def api_sections():
    """The introduction of api.md, and its text on each module."""
    introduction, *parts = re.split(r"^## (\S+)$", (DOCS / "api.md").read_text(), flags=re.M)
    return introduction, dict(zip(parts[::2], parts[1::2], strict=True))


def api_index():
    page, modules = api_sections()
    for module, text in modules.items():
        linked = API_ENTRY.sub(rf"- [`\1\2`][{module}.\1]", text)
        page += f"## {module}" + linked.replace("\n  - ", "\n    - ")  # Python-Markdown's nesting
    return page


def api_page(module, text):
    """Directives for mkdocstrings, with the members that api.md lists and no others."""
    page = f"# {module}\n"
    for entry in text.split("\n- ")[1:]:
        name, *members = re.findall(r"^(?:  - )?`(\w+)", entry, flags=re.MULTILINE)
        page += f"\n::: {module}.{name}\n    options:\n      members: {members}\n"
    return page


def relinked(markdown, folder):
    def relink(match):
        if match["path"] is None:
            return match[0]
        target = Path(os.path.normpath(folder / match["path"]))
        if target in PAGE_OF:
            return f"[{match['text']}]({PAGE_OF[target]}{match['anchor']})"
        if target.is_relative_to(DOCS):
            return f"[{match['text']}]({target.relative_to(DOCS)}{match['anchor']})"
        return match["text"]  # a file that the site does not have; tests/test_docs.py checks it

    return CODE_OR_LINK.sub(relink, markdown)


def pages():
    """Each page's name and text."""
    for name, path in ({it.name: it for it in DOCS.glob("*.md")} | TOP_PAGES).items():
        text = api_index() if name == "api.md" else path.read_text()
        if name == "hooks.md":
            text = re.sub(r"(?m)^\| `(\w+Hook)`", r"| [`\1`][hookcore.hooks.\1]", text)
        yield name, relinked(text, path.parent)
    for module, text in api_sections()[1].items():
        yield f"api/{module}.md", api_page(module, text)
    unsearched = "---\nsearch: {exclude: true}\n---\n"
    for name, path in EXAMPLES.items():
        yield name, f"{unsearched}# {path.name}\n\n````python\n{path.read_text()}````\n"
    links = [f"- [{path.name}]({path.stem}.md)\n" for path in EXAMPLES.values()]
    yield "examples/index.md", "# Examples\n\n" + "".join(links)


if __name__ == "__main__":
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(DOCS, COPY, ignore=shutil.ignore_patterns("*.md", "*.py", "__pycache__"))
    for name, text in pages():
        (COPY / name).parent.mkdir(exist_ok=True)
        (COPY / name).write_text(text)
