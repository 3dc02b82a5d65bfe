"""One covariate of a smooth: what a formula asks for, and the basis that the data can support."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nestla.arrays import Floats
from nestla.syntax.options import Options, flag, items, positive, whole, word
from nestla.syntax.tree import Node
from nestla.terms.bspline import BSpline, Spectrum, choose_breaks
from nestla.terms.training import Training
from nestla.terms.variables import Covariate, underlying

OPTIONS = ("k", "knots", "bs", "degree", "penalty_order", "m", "periodic", "period")
MAX_BASIS = 2_500


@dataclass(frozen=True)
class Margin:
    """`k` is the number of coefficients before centring."""

    node: Node
    k: int
    k_is_given: bool
    degree: int = 3
    order: int = 2
    is_cyclic: bool = False
    period: float | None = None

    @classmethod
    def from_options(cls, options: Options, default_k: int) -> tuple["Margin", ...]:
        nodes = options.call.positional
        options.exclusive("k", "knots")
        options.exclusive("penalty_order", "m")
        readers: dict[str, Callable[[Node], Any]] = {
            "k": whole(2, MAX_BASIS), "knots": whole(0, MAX_BASIS), "bs": word(("ps", "cc", "cp")),
            "degree": whole(1, 7), "penalty_order": whole(1, 4), "m": whole(1, 4),
            "period": positive,
        }  # fmt: skip
        each = {option: options.each(option, read, len(nodes)) for option, read in readers.items()}
        margins = []
        for index, (node, periodic) in enumerate(zip(nodes, _periodic(options, len(nodes)), strict=True)):
            underlying(node)
            k, knots, bs, degree, order, m, period = (each[option][index] for option in readers)
            degree = degree or 3
            k = k if knots is None else knots + degree + 1
            is_cyclic = periodic or bs in ("cc", "cp")
            margins.append(cls(node, k or default_k, k is not None, degree, order or m or 2, is_cyclic, period))
        if "period" in options.given and not any(margin.is_cyclic for margin in margins):
            raise options.given["period"].error("A period needs periodic=true or bs='cc'.")
        return tuple(margins)


class Axis:
    """A margin with its basis."""

    def __init__(self, margin: Margin, covariate: Covariate, distinct: Floats) -> None:
        self.margin, self.covariate = margin, covariate
        period = margin.period or distinct[-1] - distinct[0]
        # On a circle, values a whole period apart are one value.
        self.supported = (
            max(np.unique(np.round((distinct - distinct[0]) / period % 1, 9) % 1).size, 2)
            if margin.is_cyclic
            else distinct.size
        )
        self.k = min(margin.k, self.supported)
        degree = min(margin.degree, self.k - 1)
        if margin.is_cyclic:
            breaks = np.linspace(distinct[0], distinct[0] + period, self.k + 1)
        else:
            breaks = choose_breaks(distinct, self.k - degree)
        self.spline = BSpline(breaks, degree, margin.is_cyclic)

    @classmethod
    def learn(cls, margin: Margin, data: Training, term: str) -> "Axis | None":
        covariate = Covariate.learn(margin.node, data)
        distinct = data.distinct(covariate.expression)
        if distinct.size == 1:
            data.settings.cautions.append(f"'{covariate.name}' is the same in every row, so {term} leaves it out.")
            return None
        axis = cls(margin, covariate, distinct)
        if axis.k < margin.k and margin.k_is_given:
            data.settings.cautions.append(
                f"'{covariate.name}' has only {axis.supported} distinct values, so {term} uses k={axis.k}, not "
                f"k={margin.k}."
            )
        return axis

    def spectrum(self) -> Spectrum:
        return self.spline.spectrum(min(self.margin.order, max(self.k - 1, 2)))


def _periodic(options: Options, count: int) -> list[bool]:
    """`periodic=true` means every margin. A list gives a flag for each, or the places of those meant."""
    if "periodic" not in options.given:
        return [False] * count
    nodes = items(options.given["periodic"])
    if all(node.kind == "number" for node in nodes):
        places = [whole(0, count - 1)(node) for node in nodes]
        return [index in places for index in range(count)]
    return [bool(value) for value in options.each("periodic", flag, count)]
