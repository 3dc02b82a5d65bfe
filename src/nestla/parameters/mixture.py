"""Coefficients whose prior is a scale mixture of normals, and the normal priors that stand in for it in a fit."""

from typing import NamedTuple

from scipy import sparse

from nestla.errors import listing
from nestla.numerics.arrays import Floats, Ints
from nestla.priors import ScaleMixturePrior


class ScaleMixture(NamedTuple):
    """The d coefficients of a block that share one prior."""

    prior: ScaleMixturePrior
    names: tuple[str, ...]
    rows: sparse.csr_array  # (d, p), gives them in the prior's units from the block's own, less their prior mean
    variances: Floats  # (d,), of the normal priors that stand in, in the same units
    log_gain: float = 0.0  # the log marginal likelihood under the prior, less that under the normal ones

    @property
    def note(self) -> str:
        """Return what a summary says of the prior and of its approximation."""
        return (
            f"The prior of {listing(self.names)} is {self.prior!r}. This fit is a scale-mixture approximation, and not "
            "the mode: each has the normal prior that shrinks it as much on average. sample() gives exact draws."
        )


def outer_products(rows: sparse.csr_array, first: Ints, second: Ints) -> sparse.csr_array:
    """Return the entries at (`first`, `second`) of the outer product of each of d rows, with shape (entries, d)."""
    columns = sparse.csr_array(rows.T)
    return sparse.csr_array(columns[first] * columns[second])
