"""Laying panels out as one self-contained HTML page, or as one image."""

import base64
import html
import io
import textwrap
from collections.abc import Sequence
from itertools import combinations, count, pairwise
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from distill.reporting.drawing import GUIDE, Panel, as_text
from distill.reporting.headline import Headline

_WIDTH = 10.0  # of a panel in HTML, in inches
# Of an image, in inches: a column, a panel's caption and a line of the header.
_COLUMN, _CAPTION, _LINE = 8.5, 0.45, 0.19
_SHRUNK, _LANDSCAPE = 0.8, 1.2  # a panel's height there; the least width over height
_LAW_LINES, _DPI = 12, 120
_TONES = {  # ink and paper
    "good": ("#14602e", "#e3f4e8"),
    "caution": ("#7a4b00", "#fff3d6"),
    "bad": ("#9b1c1c", "#fde4e4"),
}
STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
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
       margin: 1.2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }}
h1 {{ margin: 0 0 0.8rem; font-size: 1.6rem; }}
h2 {{ margin: 2rem 0 0; }}
p {{ margin: 0.2rem 0 0.6rem; color: #555; }}
pre {{ background: #f5f5f5; padding: 0.8rem; overflow: auto; font-size: 14px; }}
img {{ width: 100%; }}
#verdict {{ background: {paper}; border-left: 6px solid {ink}; padding: 0.6rem 1rem; }}
#verdict strong {{ color: {ink}; font-size: 1.3rem; }}
#verdict p {{ margin: 0; color: #222; }}
#law {{ max-height: 17rem; }}
dl {{ display: flex; flex-wrap: wrap; gap: 0.4rem 2.2rem; margin: 1rem 0; }}
dt {{ color: #555; font-size: 14px; }}
dd {{ margin: 0; font-size: 1.25rem; font-weight: 600; }}
</style>
<h1>{title}</h1>
<div id="verdict"><strong>{verdict}</strong>
{reasons}</div>
<dl>{cards}</dl>
<pre id="law">{law}</pre>
{sections}
</html>
"""
_REVIEWED = (
    "The margins and the settled error are those of the linearised loop, at its worst parameters. "
    "The envelope is simulated. None of these is proved."
)


def to_html(head: Headline, panels: Sequence[Panel]) -> str:
    text, sections = html.escape, []
    for panel in panels:
        figure = Figure((_WIDTH, panel.height), layout="constrained")
        panel.draw(figure)
        picture = base64.b64encode(_render(figure, "png")).decode()
        image = f'<img alt="{text(panel.title)}" src="data:image/png;base64,{picture}">'
        sections.append(f"<h2>{text(panel.title)}</h2>\n<p>{text(panel.caption)}</p>\n{image}")
    if head.review:
        table = text("\n".join(head.review))
        sections.insert(0, f"<h2>Design review</h2>\n<p>{_REVIEWED}</p>\n<pre>{table}</pre>")
    if details := "\n".join([*head.details, "", *head.claim]).strip("\n"):
        sections.append(f"<h2>All figures</h2>\n<pre>{text(details)}</pre>")
    ink, paper = _TONES[head.tone]
    return _PAGE.format(
        title=text(head.title),
        ink=ink,
        paper=paper,
        verdict=text(head.verdict),
        reasons="".join(f"<p>{text(reason)}</p>" for reason in head.reasons),
        cards="".join(
            f"<div><dt>{text(name)}</dt><dd>{text(value)}</dd></div>"
            for name, value in head.cards.items()
        ),
        law=text("\n".join(head.law)),
        sections="\n".join(sections),
    )


def to_image(head: Headline, panels: Sequence[Panel], kind: str) -> bytes:
    """The headline across the top, and under it as few columns as make a landscape page."""
    reasons = [line for reason in head.reasons for line in textwrap.wrap(reason, 105)]
    law = head.law[:_LAW_LINES] + ["... `distill export` has it all."] * (
        len(head.law) > _LAW_LINES
    )
    law += ["", *head.review] if head.review else []
    top = 1.1 + _LINE * max(len(reasons) + len(head.claim), len(law))
    for across in count(2):
        columns = _columns(panels, across)
        tallest = max(sum(map(_height, column)) for column in columns)
        if across * _COLUMN >= _LANDSCAPE * (top + tallest):
            break
    figure = Figure((across * _COLUMN, top + tallest), layout="constrained")
    _header(figure, head, reasons, law)
    body: Any = figure.add_subfigure(figure.add_gridspec(2, height_ratios=[top, tallest])[1])
    for place, column in zip(body.subfigures(1, across), columns, strict=False):
        heights = list(map(_height, column))
        spare = max(tallest - sum(heights), 0.01)
        parts = place.subfigures(len(column) + 1, 1, height_ratios=[*heights, spare])
        for part, panel in zip(parts, column, strict=False):
            caption = textwrap.fill(f"{panel.title}. {panel.caption}", 125)
            part.suptitle(as_text(caption), x=0.01, ha="left", size=9)
            panel.draw(part)
    return _render(figure, kind)


def _height(panel: Panel) -> float:
    return _SHRUNK * panel.height + _CAPTION


def _columns(panels: Sequence[Panel], most: int) -> list[Sequence[Panel]]:
    """In reading order, and split so that the tallest is as short as it can be."""
    cuts = combinations(range(1, len(panels)), min(most, len(panels)) - 1)
    splits = ([panels[a:b] for a, b in pairwise([0, *own, len(panels)])] for own in cuts)
    return min(splits, key=lambda split: max(sum(map(_height, column)) for column in split))


def _header(figure: Figure, head: Headline, reasons: list[str], law: list[str]) -> None:
    def put(left: float, down: float, lines: Sequence[str], **style: Any) -> None:
        place = left, figure.get_figheight() - down
        text = as_text("\n".join(lines))
        inches = figure.dpi_scale_trans
        figure.text(*place, text, transform=inches, va="top", in_layout=False, zorder=1, **style)

    ink, paper = _TONES[head.tone]
    put(0.15, 0.12, [head.title], size=15, weight="bold")
    box = {"facecolor": paper, "edgecolor": "none", "pad": 4}
    put(0.2, 0.55, [head.verdict], size=12, weight="bold", color=ink, bbox=box)
    put(0.15, 0.92, reasons, size=10)
    put(0.15, 1.0 + _LINE * len(reasons), head.claim, family="monospace", size=9)
    left = _COLUMN + 0.15
    for name, value in head.cards.items():
        put(left, 0.15, [name], color=GUIDE)
        put(left, 0.36, [value], size=12, weight="bold")
        left += 0.3 + max(0.065 * len(name), 0.11 * len(value))
    put(_COLUMN + 0.15, 0.8, law, family="monospace", size=10)


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    if kind == "png":  # `savefig` would draw it all twice
        figure.set_dpi(_DPI)
        FigureCanvasAgg(figure).print_png(buffer)
    else:
        figure.savefig(buffer, format=kind, dpi=_DPI)
    return buffer.getvalue()
