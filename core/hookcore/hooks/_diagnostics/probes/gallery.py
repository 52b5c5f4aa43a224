"""A page that shows one probe's files, with their labels."""

from html import escape
from itertools import groupby
from typing import Any

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 1.5rem }
h1 { font-size: 1.3rem; margin: 0; overflow-wrap: anywhere }
p, th { color: GrayText; font-weight: normal }
table { border-collapse: collapse; width: 100% }
th, td { border-top: 1px solid #8884; padding: .75rem; text-align: left; vertical-align: top }
th { white-space: nowrap; width: 1% }
div { display: flex; flex-wrap: wrap; gap: .75rem }
figure { margin: 0 }
img, video { display: block; image-rendering: pixelated; max-width: 100%; outline: 1px solid #8884 }
figcaption, td p { color: CanvasText; margin: .3rem 0 0; overflow-wrap: anywhere }
figcaption { min-width: 100%; width: 0 }
"""
_SMALLEST = 160
"""Pictures are enlarged to about this many pixels a side."""


def gallery(name: str, subtitle: str, files: list[dict[str, Any]]) -> str:
    """The page belongs in the folder of the files."""
    has_ranks = any(file["rank"] for file in files)
    rows = [
        _row(f"rank {rank}, {row}" if has_ranks else str(row), list(members))
        for (rank, row), members in groupby(files, lambda file: (file["rank"], file["row"]))
    ]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(name)}</title>\n<style>{_STYLE}</style>",
            f"<h1>{escape(name)}</h1>\n<p>{escape(subtitle)}</p>\n<table>",
            *rows,
            "</table>\n</html>\n",
        ]
    )


def _row(heading: str, files: list[dict[str, Any]]) -> str:
    labels = {file["label"] for file in files}
    shared = labels.pop() if len(labels) == 1 else None
    figures = "".join(_figure(file, None if shared else file["label"]) for file in files)
    caption = f"<p>{escape(shared)}</p>" if shared else ""
    return f"<tr><th>{heading}</th><td><div>{figures}</div>{caption}</td></tr>"


def _figure(file: dict[str, Any], caption: str | None) -> str:
    source = escape(file["path"].rpartition("/")[2])
    if file["kind"] == "array":
        shown = f'<a href="{source}">array of shape {tuple(file["shape"])}</a>'
    else:
        height, width = file["shape"][-3:-1]
        width *= max(1, _SMALLEST // max(height, width))
        if file["kind"] == "video" and not source.endswith(".gif"):
            shown = f'<video src="{source}" width="{width}" controls autoplay loop muted></video>'
        else:
            alt = escape(file["label"] or "")
            shown = f'<a href="{source}"><img src="{source}" width="{width}" alt="{alt}"></a>'
    below = f"<figcaption>{escape(caption)}</figcaption>" if caption else ""
    return f"<figure>{shown}{below}</figure>"
