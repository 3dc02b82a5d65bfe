"""Which panels show a model as a whole: its survival curves, or the link that it learned."""

from functools import partial

from nestla.arrays import scattered
from nestla.data.table import Table
from nestla.effects.terms import Band
from nestla.families.curves import Survival
from nestla.fitting.fit import Fit
from nestla.plots.link import learned_link
from nestla.plots.style import Panel
from nestla.plots.survival import standardised_curves

_MOST_ROWS = 1000


def whole_panels(fit: Fit, rows: Table | None, band: Band) -> list[Panel]:
    """They are averages or ranges over the rows, so without rows there are none."""
    if rows is None:
        return []
    some = rows.take(scattered(len(rows), _MOST_ROWS))
    if isinstance(fit.family, Survival):
        return [standardised_curves(fit, some, rows, band)]
    further = [nodes for own in fit.structure.description.predictors[1:] for nodes in own.pieces().values()]
    return [partial(learned_link, fit, some, band)] if fit.family.plain is not fit.family and not any(further) else []
