"""The priors that a user gives to fixed effects, as a normal prior on their block and any scale mixtures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from nestla.errors import ModelValidationError
from nestla.numerics.arrays import Floats
from nestla.parameters.mixture import ScaleMixture, outer_products
from nestla.parameters.parameter import Settings
from nestla.priors import SLOPES, GaussianPrior, ScaleMixturePrior
from nestla.terms.precisions.base import Constant

CoefficientPrior = GaussianPrior | ScaleMixturePrior


def given_priors(
    names: Sequence[str], prefix: str, settings: Settings, default: GaussianPrior | None
) -> dict[int, CoefficientPrior]:
    """Return the priors by column: each coefficient's own, or else that of all slopes, or else the `default`."""

    def claimed(name: str) -> CoefficientPrior | None:
        prior = settings.claim(prefix + name)
        if prior is None or isinstance(prior, CoefficientPrior):
            return prior
        raise ModelValidationError(
            f"The prior of '{prefix}{name}' must be a GaussianPrior, StudentTPrior, LaplacePrior or Horseshoe, not "
            f"{prior!r}. To hold a coefficient at a value, use offset()."
        )

    slopes = set(names) - {"Intercept"}
    of_slopes = claimed(SLOPES) if slopes and SLOPES not in slopes else None
    priors = (claimed(name) or (of_slopes if name in slopes else None) or default for name in names)
    return {column: prior for column, prior in enumerate(priors) if prior}


def normal_prior(
    priors: Mapping[int, CoefficientPrior], names: Sequence[str], report: sparse.csr_array, information: float
) -> tuple[Floats, Constant, list[ScaleMixture]]:
    """Return the prior means of the user's coefficients, the precision of the block's own, and the scale mixtures.

    `report` (p, p) maps the block's coefficients to the user's. It is triangular up to a permutation, so its diagonal
    gives the determinant. Each scale mixture starts with local variances of 1.
    """
    columns, (means, precisions), mixtures = defaultdict(list), np.zeros((2, len(names))), []
    for column, prior in priors.items():
        columns[prior].append(column)
    for prior, own in columns.items():
        if isinstance(prior, GaussianPrior):
            means[own], precisions[own] = prior.mean, prior.precision
            continue
        units = prior.units(np.abs(report.diagonal()[own]), information)
        means[own], precisions[own] = prior.location, units**-2
        rows = sparse.diags_array(1 / units).tocsr() @ report[own]
        mixtures.append(ScaleMixture(prior, tuple(names[j] for j in own), rows, np.ones(len(own))))
    named = list(priors)
    # An entry that cancels at these precisions keeps its place, since it will not cancel at others.
    places = (abs(report[named]).T @ abs(report[named])).tocoo().coords
    matrix = sparse.coo_array((outer_products(report, *places) @ precisions, places), report.shape)
    log_det = np.log(precisions[named] * report.diagonal()[named] ** 2).sum()
    return means[named], Constant(matrix, log_det), mixtures


def reweighted(precision: Constant, old: Sequence[ScaleMixture], new: Sequence[ScaleMixture]) -> Constant:
    """Return a precision with other variances for its scale mixtures. Its log determinant carries their `log_gain`."""
    matrix, log_det = precision.lower_triangle.copy(), precision.log_det
    for before, after in zip(old, new, strict=True):
        matrix.data += outer_products(after.rows, *matrix.coords) @ (1 / after.variances - 1 / before.variances)
        log_det += np.log(before.variances / after.variances).sum() + 2 * (after.log_gain - before.log_gain)
    return Constant(matrix, log_det)
