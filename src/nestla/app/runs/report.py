"""One self-contained page with a model's summary, its terms and its checks."""

import base64
import html
import io
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from nestla.errors import NestlaError
from nestla.numerics.runtime.threads import running
from nestla.results.base import BaseResult
from nestla.results.effects.terms import Band, shown_components
from nestla.results.summaries.summary import Summary

_MOST_TERMS = 24  # Plotting more terms makes the report more complete, but slower and larger.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 68rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.35rem } h2 { font-size: 1.15rem; margin-top: 2.2rem; border-bottom: 1px solid #ccc }
section > div { overflow-x: auto } p { white-space: pre-wrap } img { max-width: 100% }
table { border-collapse: collapse; margin: 1.2rem 0; font-variant-numeric: tabular-nums; white-space: nowrap }
caption { text-align: left; font-weight: 600 }
th, td { padding: 0.15rem 0.7rem; text-align: right } th { border-bottom: 1px solid #888; font-weight: 500 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def report_html(model: BaseResult, summary: Summary) -> str:
    """Return the report as HTML. A section that fails shows its error instead, so that the fit is never lost."""
    parts = {"Summary": summary._repr_html_(), "Terms": _part(_terms, model), "Checks": _part(_checks, model)}
    title = html.escape(model._title)
    return (
        f'<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>\n"
        + "".join(f"<section><h2>{name}</h2>\n{content}</section>\n" for name, content in parts.items())
        + "</html>\n"
    )


def _part(make: Callable[[BaseResult], str], model: BaseResult) -> str:
    try:
        return make(model)
    except Exception as error:
        reason = str(error) if isinstance(error, NestlaError) else f"This part could not be made: {error!r}"
        return f"<p>{html.escape(reason)}</p>"


def _terms(model: BaseResult) -> str:
    if not find_spec("matplotlib"):
        return "<p>Pictures need Matplotlib, which nestla's extra [plot] installs.</p>"
    from matplotlib.figure import Figure

    from nestla.results.plots.style import figure_of
    from nestla.results.plots.terms import term_panels
    from nestla.results.plots.whole import whole_panels

    rows = model._rows(None, "a report").table
    with running(model._fit.threads):
        components = shown_components(model._fit, rows, None)
        panels = whole_panels(model._fit, rows, Band()) + term_panels(
            model._fit, components[:_MOST_TERMS], rows, Band()
        )
        figure = figure_of(Figure, panels)
    caption = "Each term's part in its linear predictor, with pointwise 95% intervals."
    caption += f" These are the first {_MOST_TERMS} of {len(components):,} terms." * (len(components) > _MOST_TERMS)
    return f"<p>{caption}</p>{_picture(figure, 'The effect of each term')}"


def _checks(model: BaseResult) -> str:
    check = model.check()
    if not find_spec("matplotlib"):
        return check._repr_html_()
    from matplotlib.figure import Figure

    return check._repr_html_() + _picture(check._drawn_on(Figure), "Quantile residuals")


def _picture(figure: Any, description: str) -> str:
    """Return a figure as an inline SVG image. Its text stays text, so a browser shows glyphs that Matplotlib lacks."""
    from matplotlib import rc_context

    drawing = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nestla"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(drawing, format="svg", dpi=150, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}">'
