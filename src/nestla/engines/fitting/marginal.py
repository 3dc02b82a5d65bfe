"""The covariance of one submodel's coefficients x′ = T(θ)x, as the marginal of a joint model's."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from nestla.engines.fitting.covariance import Covariance, Variances
from nestla.engines.fitting.widening import Widening
from nestla.engines.laplace.newton import Mode
from nestla.model.joint.embedding import Embedding, EntryMap
from nestla.numerics.arrays import Floats
from nestla.numerics.linalg.arrow import ArrowPattern

# A longer difference in a multiplier suffers less from rounding, and more from truncation.
_SPACING = 1e-6


class MarginalFactor:
    """It gives the products and the entries of TΣTᵀ, as a factor does those of Σ."""

    def __init__(self, whole: Mode, embedding: Embedding, pattern: ArrowPattern) -> None:
        """Take the joint model's mode, and the submodel's own pattern, which the joint model's holds."""
        self.whole, self.embedding, self._pattern = whole, embedding, pattern
        self.scales = embedding.scales(whole.theta)

    def solve(self, right: Floats) -> Floats:
        solved = self.whole.factor.solve(self.embedding.pulled_back(right, self.scales))
        return self.embedding.local(solved, self.scales)

    def inverse(self, pattern: ArrowPattern) -> Floats:
        holding, entries = self.holding(pattern)
        return entries.local(self.whole.factor.inverse(holding), self.scales)

    def holding(self, pattern: ArrowPattern) -> tuple[ArrowPattern, EntryMap]:
        """Return a pattern of the joint model that holds one of the submodel, and the map between the two."""
        whole = self.whole.problem.pattern
        if pattern is not self._pattern:
            whole = ArrowPattern.holding(whole.sparse_size, whole.border_size, *self.embedding.entries_of(pattern))
        return whole, EntryMap(self.embedding, pattern, whole)


class MarginalCovariance(Covariance):
    """The covariance of x′ and the submodel's θ. A copy's coefficients also move directly with their multiplier."""

    def __init__(self, whole: Covariance, factor: MarginalFactor, auxiliaries: int) -> None:
        """Take the joint model's covariance, and the number of the submodel's own auxiliary parameters."""
        self._whole, self._factor, self._embedding = whole, factor, factor.embedding
        self._scales, self._own = factor.scales, factor.embedding.parameters
        self._count, self._size = factor.whole.theta.size, factor.whole.x.size
        self.is_conditional, self.directions = whole.is_conditional, whole.directions[self._own]
        self.layer_count = whole.layer_count
        self.auxiliaries = [j for j in range(auxiliaries) if self._own[j] in whole.auxiliaries]
        self._rates = {own.parameter: self._embedding.rates(own) for own in self._embedding.free_copies}
        self._multipliers = np.array(list(self._rates), dtype=np.int64)
        moves = [self._embedding.local(factor.whole.x, rates) for rates in self._rates.values()]
        self._direct = np.reshape(moves, (len(moves), self._scales.size)).T  # ∂x′/∂β with x held, (p′, copies)

    @cached_property
    def widening(self) -> Widening:
        """Return the raised variances alone. The rest of the widening comes with the joint model's covariance."""
        return Widening(self._whole.widening.theta[self._own], np.zeros((self._scales.size, 0)))

    @cached_property
    def with_theta(self) -> Floats:
        of_x, of_theta = np.split(self._whole.with_theta[:, self._own], [self._size])
        return np.vstack([self._moved(of_x, of_theta), of_theta[self._own]])

    def log_det_derivatives(self) -> Floats:
        return self._whole.log_det_derivatives()

    def times(self, gradients: Floats) -> Floats:
        left, right = self._through_multipliers
        product = self._whole.times(self._embedding.pulled_back(gradients, self._scales))
        return self._embedding.local(product, self._scales) + left @ (right.T @ gradients)

    def entries(self, pattern: ArrowPattern, is_widened: bool = True) -> Floats:
        holding, entries = self._factor.holding(pattern)
        values = entries.local(self._whole.entries(holding, is_widened), self._scales)
        if self._rates:
            pattern.add_low_rank(values, *self._through_multipliers)
        return values

    def entry_derivatives(self, pattern: ArrowPattern) -> Iterator[Floats]:
        holding, entries = self._factor.holding(pattern)
        covariance = self._factor.whole.factor.inverse(holding)
        direct = self._along_multipliers(lambda scales: entries.local(covariance, scales))
        for derivative, own in zip(self._whole.entry_derivatives(holding), direct, strict=False):
            yield entries.local(derivative, self._scales) + own

    def derivatives_of(self, function: Callable[[Floats], Floats]) -> Floats:
        return self._whole.derivatives_of(lambda theta: function(theta[self._own]))

    def among(self, gradients: Floats, in_theta: Floats) -> Floats:
        in_x = self._embedding.pulled_back(gradients, self._scales)
        return self._whole.among(in_x, self._in_theta(gradients.T, in_theta.T).T)

    def derivatives_among(self, gradients: Floats) -> Floats:
        def among(scales: Floats) -> Floats:
            in_x = self._embedding.pulled_back(gradients, scales)
            return in_x.T @ self._factor.whole.factor.solve(in_x)

        found = self._whole.derivatives_among(self._embedding.pulled_back(gradients, self._scales))
        return found + self._along_multipliers(among) if self._rates else found

    def variances(self, gradients: sparse.csr_array, in_theta: Floats, with_derivatives: bool) -> Variances:
        def at(scales: Floats, in_theta: Floats, with_derivatives: bool) -> Variances:
            return self._whole.variances(gradients @ self._embedding.matrix(scales), in_theta, with_derivatives)

        in_theta = self._in_theta(gradients, in_theta)
        values, derivatives = at(self._scales, in_theta, with_derivatives)
        if with_derivatives and self._rates:
            derivatives += self._along_multipliers(lambda scales: at(scales, in_theta, False).values)
        return Variances(values, derivatives)

    def draws(self, z: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return as many draws as z has columns. The joint model has other coefficients, so it needs normals anew."""
        x, theta = self._whole.draws(rng.standard_normal((self._size, z.shape[1])), rng)
        return self._moved(x, theta), theta[self._own]

    def _moved(self, x: Floats, theta: Floats) -> Floats:
        """Return the changes (p′, k) in x′, for small changes (p, k) in x and (m, k) in θ."""
        return self._embedding.local(x, self._scales) + self._direct @ theta[self._multipliers]

    def _in_theta(self, gradients: Floats | sparse.csr_array, in_theta: Floats) -> Floats:
        """Return gradients (q, m) in the joint model's θ, from those in x′, (q, p′), and in the submodel's θ."""
        found = in_theta @ np.eye(self._count)[self._own]
        found[:, self._multipliers] += gradients @ self._direct
        return np.asarray(found)

    @cached_property
    def _through_multipliers(self) -> tuple[Floats, Floats]:
        """Return the factors of what the multipliers' direct effect adds to the covariance, each (p′, 2 copies)."""
        of_x, of_theta = np.split(self._whole.with_theta[:, self._multipliers], [self._size])
        half = self._moved(of_x, of_theta / 2)
        return np.hstack([half, self._direct]), np.hstack([self._direct, half])

    def _along_multipliers(self, function: Callable[[Floats], Floats]) -> Floats:
        """Return the layers of derivatives, on a new first axis, of a function of the scales of T."""
        here = function(self._scales)
        found = np.zeros((self.layer_count, *here.shape))
        for j, rates in self._rates.items():
            change = (function(self._scales + _SPACING * rates) - here) / _SPACING
            found[1:] += np.multiply.outer(self._whole.directions[j], change)
        return found
