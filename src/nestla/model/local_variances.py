"""The local variances of all a model's coefficients whose priors are scale mixtures of normals."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from nestla.errors import ModelValidationError, listing
from nestla.model.prior import PriorValue
from nestla.model.problem import System
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats
from nestla.parameters.mixture import outer_products


class LocalVariances:
    """The prior as a function of d local variances. Each is in the units of its own mixture."""

    def __init__(self, system: System) -> None:
        self._system, structure, layout = system, system.structure, system.prior.layout
        found = [(placed, mixture) for placed in structure.blocks for mixture in placed.block.mixtures]
        self.mixtures = [mixture for _, mixture in found]
        ends = np.cumsum([0, *(len(mixture.names) for mixture in self.mixtures)]).tolist()
        self.slices = [slice(*pair) for pair in pairwise(ends)]
        self.fitted = np.concatenate([np.zeros(0), *(mixture.variances for mixture in self.mixtures)])
        if not found:
            return
        identity = sparse.eye_array(system.pattern.size, format="csr")
        self.rows = sparse.vstack([mixture.rows @ identity[placed.coefficients] for placed, mixture in found], "csr")
        self._own = slice(layout.rows.size - layout.flat.size)  # the entries of Q that are not the vague prior's
        self._outer = outer_products(self.rows, layout.rows[self._own], layout.cols[self._own])
        for placed, mixture in found:
            if structure.imposed[:, placed.coefficients].any():
                raise ModelValidationError(
                    f"The constraints involve fixed effects, so {listing(mixture.names)} cannot have the prior "
                    f"{mixture.prior!r}. Use a GaussianPrior."
                )

    def __bool__(self) -> bool:
        return bool(self.mixtures)

    def prior_at(self, theta: Floats, variances: Floats) -> PriorValue:
        """Return the prior at θ (m,) and the local `variances` (d,), without its derivatives in θ."""
        value = self._system.prior.at(theta, with_derivatives=False)
        if self:
            value.entries[self._own] += self._outer @ (1 / variances - 1 / self.fitted)
            value.log_det += float(np.log(self.fitted / variances).sum())
        return value

    def posterior_variances(self, covariance: Floats) -> Floats:
        """Return the variances (d,) of `rows @ x`, given Σ on the pattern."""
        prior = self._system.prior
        return np.asarray((covariance[prior.positions] * prior.multiplicity)[self._own] @ self._outer)

    def structure_with(self, variances: Floats, log_gains: Sequence[float]) -> Structure:
        """Return the structure whose normal priors have these `variances` (d,), with each mixture's `log_gain`."""
        parts = zip(self.mixtures, self.slices, log_gains, strict=True)
        new = iter([mixture._replace(variances=variances[own], log_gain=gain) for mixture, own, gain in parts])
        blocks = (placed.block for placed in self._system.structure.blocks)
        return self._system.structure.with_blocks(
            [block.with_mixtures([next(new) for _ in block.mixtures]) if block.mixtures else block for block in blocks]
        )
