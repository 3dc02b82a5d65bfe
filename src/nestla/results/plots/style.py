"""All figures share these colours, settings and layout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nestla.errors import ModelValidationError

NewFigure = Callable[..., Figure]
Panel = Callable[[Axes], None]

INK, GREY, ACCENT = "#1f4e79", "0.45", "#c8501e"
# Colour-blind readers can tell apart these colours of Okabe and Ito.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PANEL_INCHES = (3.7, 2.9)
_SETTINGS: dict[Any, Any] = {
    # A dollar sign in a name or level must not start mathematical text.
    "text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False,
    "font.size": 9, "axes.titlesize": 10, "axes.titley": 1.0, "axes.linewidth": 0.6,
    "axes.spines.top": False, "axes.spines.right": False, "xtick.labelsize": 8, "ytick.labelsize": 8,
    "xtick.major.width": 0.6, "ytick.major.width": 0.6, "legend.frameon": False, "legend.fontsize": 8,
    "legend.title_fontsize": 8, "lines.linewidth": 1.4, "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 6), "figure.constrained_layout.w_pad": 0.1, "figure.constrained_layout.h_pad": 0.08,
}  # fmt: skip


def figure_of(new_figure: NewFigure, panels: Sequence[Panel]) -> Figure:
    """Return a figure with the panels in a grid of up to three columns."""
    if not panels:
        raise ModelValidationError("The model has no terms to plot but its intercept.")
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows, scale = math.ceil(len(panels) / columns), 1.35 if len(panels) == 1 else 1
    with matplotlib.rc_context(_SETTINGS):
        size = (_PANEL_INCHES[0] * columns * scale, _PANEL_INCHES[1] * rows * scale)
        figure = new_figure(figsize=size, layout="constrained")
        cells = figure.add_gridspec(rows, columns)
        for index, draw in enumerate(panels):
            draw(figure.add_subplot(cells[index]))
    return figure


def text(value: object, most: int = 44) -> str:
    """Return a name or level on one line, shortened in the middle to `most` characters."""
    spelled = f"{value:.4g}" if isinstance(value, float) and not value.is_integer() else str(value)
    spelled = spelled.removesuffix(".0" if isinstance(value, float) else " 00:00:00")
    spelled = "".join(character if character.isprintable() else " " for character in spelled)
    return spelled if len(spelled) <= most else f"{spelled[: most // 2]}…{spelled[1 - most // 2 :]}"
