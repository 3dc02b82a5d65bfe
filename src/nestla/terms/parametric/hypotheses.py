"""This module states the hypothesis that a whole parametric term is zero, as linear functions of the coefficients.

Each function is defined by the cells of the factors, so none depends on how they are coded.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np
from scipy import sparse

from nestla.formula.algebra import Product
from nestla.terms.base import TermHypotheses
from nestla.terms.parametric.coding import Coding, Contrast, Run, term_name


def term_hypotheses(coding: Coding, products: Sequence[Product]) -> dict[str, TermHypotheses]:
    """Return the hypotheses of each term but the intercept, on the columns of the `coding`."""
    variables = {term_name(product): set(product) for product in products}
    runs: dict[str, list[Run]] = {name: [] for name in variables}
    for run in coding.runs:
        runs[coding.terms[run.first]].append(run)

    def stacked(parts: Iterator[sparse.csr_array]) -> sparse.csr_array:
        return sparse.csr_array(sparse.vstack([sparse.csr_array((0, coding.size)), *parts]))

    def own(names: Sequence[str]) -> sparse.csr_array:
        return stacked(_share(run, run, coding.size) for name in names for run in runs[name])

    def marginal(tested: Run) -> sparse.csr_array:
        differenced = {contrast.factor for contrast in tested.contrasts if not contrast.full}
        alike = (run for run in coding.runs if run.powers == tested.powers)
        shares = (_share(tested, run, coding.size) for run in alike if differenced <= {c.factor for c in run.contrasts})
        return reduce(lambda total, share: total + share, shares)

    return {
        name: TermHypotheses(
            own([name]),
            own([other for other in runs if variables[other] > variables[name]]),
            stacked(map(marginal, runs[name])),
        )
        for name in runs
        if variables[name]
    }


def _share(tested: Run, run: Run, size: int) -> sparse.csr_array:
    """Return the weights (tested.width, size) of a run's coefficients in the contrasts of the `tested` run's cells.

    Those are differences from a factor's first level, or all its levels if it is coded in full. A factor that is not
    tested is averaged over, with equal weights.
    """
    rows: Mapping[object, Contrast] = {contrast.factor: contrast for contrast in tested.contrasts}
    columns: Mapping[object, Contrast] = {contrast.factor: contrast for contrast in run.contrasts}
    weights, places = sparse.csr_array(np.ones((1, 1))), np.array([run.first])
    for factor in dict.fromkeys(contrast.factor for contrast in (*tested.contrasts, *run.contrasts)):
        count = len(factor.levels)
        by_level = columns[factor].matrix if factor in columns else sparse.csr_array(np.ones((count, 1)))
        if factor not in rows:
            by_level = sparse.csr_array(by_level.mean(axis=0)[None])
        elif not rows[factor].full:
            by_level = by_level[1:] - by_level[np.zeros(count - 1, dtype=np.int64)]
        weights = sparse.kron(weights, by_level, format="csr")
        if factor in columns:
            stride = run.strides[run.contrasts.index(columns[factor])]
            places = np.add.outer(places, stride * np.arange(by_level.shape[1])).ravel()
    return sparse.csr_array((weights.data, places[weights.indices], weights.indptr), shape=(weights.shape[0], size))
