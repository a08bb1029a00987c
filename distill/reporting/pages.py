"""Laying panels out as one self-contained HTML page, or as one image."""

import base64
import html
import io
import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure

from distill.reporting.panels import WIDTH, Panel, as_text

STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 4),
}
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 62rem;
       margin: 2rem auto; padding: 0 1rem; }}
h2 {{ margin: 2rem 0 0; }}
p {{ margin: 0.2rem 0 0.6rem; color: #555; }}
pre {{ background: #f5f5f5; padding: 0.8rem; overflow-x: auto; font-size: 14px; }}
img {{ width: 100%; }}
</style>
<h1>{title}</h1>
<pre>{summary}</pre>
{sections}
</html>
"""


def to_html(title: str, summary: str, panels: Sequence[Panel]) -> str:
    sections = []
    for panel in panels:
        figure = Figure((WIDTH, panel.height), layout="constrained")
        panel.draw(figure)
        picture = base64.b64encode(_render(figure, "png")).decode()
        heading, caption = html.escape(panel.title), html.escape(panel.caption)
        image = f'<img alt="{heading}" src="data:image/png;base64,{picture}">'
        sections.append(f"<h2>{heading}</h2>\n<p>{caption}</p>\n{image}")
    return _PAGE.format(
        title=html.escape(title), summary=html.escape(summary), sections="\n".join(sections)
    )


def to_image(title: str, panels: Sequence[Panel], kind: str) -> bytes:
    heights = [panel.height + 0.5 for panel in panels]
    figure = Figure((WIDTH, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(as_text(title), size=13, weight="bold")
    parts = figure.subfigures(len(panels), 1, height_ratios=heights, squeeze=False)
    for part, panel in zip(parts.flat, panels, strict=True):
        part.suptitle(
            textwrap.fill(f"{panel.title}. {panel.caption}", 150), x=0.01, ha="left", size=9
        )
        panel.draw(part)
    return _render(figure, kind)


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()
