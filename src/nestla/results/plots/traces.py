"""This module draws trace plots of posterior draws."""

from collections.abc import Sequence

from matplotlib import pyplot
from matplotlib.figure import Figure

from nestla.numerics.arrays import Floats


def trace_figure(named: Sequence[tuple[str, Floats]], chains: int) -> Figure:
    """Return a trace and a histogram for each name and its draws (draws,), which run chain after chain."""
    size = (9, 0.5 + 1.4 * len(named))
    figure, panels = pyplot.subplots(
        len(named), 2, figsize=size, width_ratios=(3, 1), squeeze=False, layout="constrained"
    )
    for (trace, histogram), (name, draws) in zip(panels, named, strict=True):
        trace.plot(draws.reshape(chains, -1).T, linewidth=0.5, alpha=0.7)
        trace.set_title(name, loc="left", fontsize="medium", parse_math=False)
        trace.margins(x=0)
        histogram.hist(draws, bins=40, density=True, color="0.55")
        histogram.set_yticks([])
        trace.spines[["top", "right"]].set_visible(False)
        histogram.spines[["top", "right", "left"]].set_visible(False)
    panels[-1, 0].set_xlabel("Iteration")
    panels[-1, 1].set_xlabel("Value")
    return figure
