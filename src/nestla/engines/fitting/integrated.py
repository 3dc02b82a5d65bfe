"""An integrated fit is a mixture of normal approximations, one for each of a few values of the hyperparameters."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from nestla.engines.fitting.fit import Fit, FitRecord
from nestla.engines.inla.conditional import with_sites
from nestla.engines.inla.expectation_propagation import Sites
from nestla.engines.inla.full_laplace import log_densities
from nestla.engines.inla.integration import SCORES
from nestla.engines.inla.skewness import third_cumulants
from nestla.engines.laplace.newton import Mode, gaussian_mode
from nestla.engines.likelihoods.base import QuadraticApproximation
from nestla.errors import DataContractError
from nestla.model.layout import Placed
from nestla.model.problem import Problem, System
from nestla.model.reporting import reported
from nestla.numerics.arrays import Floats
from nestla.numerics.marginals.base import LatentMarginals
from nestla.numerics.marginals.gaussian import GaussianMarginals, NormalMixture
from nestla.numerics.marginals.skew_normal import SkewNormalMarginals, blended
from nestla.numerics.marginals.tabulated import TabulatedMarginals
from nestla.numerics.runtime.threads import parallel_map, running

Result = TypeVar("Result")

STRATEGIES = ("gaussian", "simplified_laplace", "laplace")
_POINTS = 301  # on each full-Laplace marginal's grid; more give finer quantiles, and take more memory
_BATCH_NUMBERS = 2**20  # larger batches of full-Laplace marginals take more memory and fewer passes
_FLOPS_PER_ROW = 500  # a row of a pass costs about as much as this many operations of a factorisation
_LEAST_THREADED_FLOPS = 2e6  # a lower limit lets smaller models use threads, which then contend for the GIL


def is_tiny(system: System, share: float = 1.0) -> bool:
    """Return whether a model is so small that its time is mostly Python's, and threads would only wait.

    Each piece of the work is that `share` of a Newton step.
    """
    return share * (system.solver.flops + _FLOPS_PER_ROW * system.totals.rows) < _LEAST_THREADED_FLOPS


class HyperMixture(NamedTuple):
    """This holds all that integration adds to a fit, for c components. It holds no factor and no rows."""

    weights: Floats  # (c,)
    thetas: Floats  # (c, m)
    quadratics: list[QuadraticApproximation]  # each component's Gaussian likelihood
    log_marginal_likelihood: float
    quantiles: Floats  # of θ, with a row of m for each of the normal `SCORES`
    strategy: str  # one of `STRATEGIES`, for the latent marginals
    priors: dict[str, str]  # as the summary lists them
    optimised: dict[str, float]  # the estimates from which integration started
    active_bounds: list[str]  # the hyperparameters whose posterior a bound cuts off


class IntegratedFit(Fit):
    """An integrated fit averages over θ, as in INLA (Rue, Martino and Chopin 2009).

    Its `mode`, `theta` and `x` are those at the mode of the hyperparameters' posterior.
    """

    engine = "inla"

    def __init__(self, mode: Mode, record: FitRecord, mixture: HyperMixture, sites: list[Sites] | None = None) -> None:
        super().__init__(mode, record)
        self.mixture, self._sites = mixture, sites

    @property
    def log_marginal_likelihood(self) -> float:
        return self.mixture.log_marginal_likelihood

    @property
    def weights(self) -> Floats:
        return self.mixture.weights

    @property
    def thetas(self) -> Floats:
        return self.mixture.thetas

    def map_mixture(self, function: Callable[[Fit], Result]) -> list[Result]:
        with running(1 if is_tiny(self.problem) else self.threads):
            return parallel_map(lambda index: function(self.mixture_component(index)), range(self.weights.size))

    def mixture_component(self, index: int) -> Fit:
        with running(self.threads):
            mode = gaussian_mode(self.problem, self.mixture.quadratics[index], self.thetas[index])
        component = Fit(mode, self.record, self.threads)
        component.structure = self.structure  # which may leave terms out
        return component

    @cached_property
    def hyperparameters(self) -> dict[str, float]:
        """Return each hyperparameter's posterior median, on its natural scale."""
        medians = zip(self.problem.parameters, self.mixture.quantiles[SCORES.size // 2], strict=True)
        return {parameter.name: float(parameter.scale.natural(median)) for parameter, median in medians}

    def hyperparameter_marginals(self) -> dict[str, TabulatedMarginals]:
        columns = zip(self.problem.parameters, self.mixture.quantiles.T, strict=True)
        return {p.name: tabulated(p.scale.natural(theta)) for p, theta in columns if p.is_free}

    @cached_property
    def _label_moments(self) -> Floats:
        """Return each label's mean and variance in each mixture component, with shape (2, labels, c)."""
        blocks = self.structure.blocks
        report = self.report(blocks)
        return np.stack(self.map_mixture(lambda fit: (fit.means(blocks), fit.variances(report))), axis=-1)

    @cached_property
    def label_thirds(self) -> Floats:
        """Return each label's third cumulant over the cube of its variance, a ratio that changes little with θ."""
        report = self.report(self.structure.blocks)
        if self._sites is None:
            return np.zeros(report.shape[0])
        assert isinstance(self.problem, Problem)  # a saved fit comes with these
        with running(self.threads):
            variances = Fit.variances(self, report)
            cumulants = third_cumulants(self.problem, self.mode, self._sites, report)
            return np.nan_to_num(cumulants / variances / variances / variances, posinf=0, neginf=0)

    def marginals(self, name: str | None = None, is_quick: bool = False) -> LatentMarginals:
        if name is not None and self.hidden_part(name) is not None:
            parts = self.map_mixture(lambda fit: fit.marginals(name))
            means, variances = np.transpose([(part.mean, part.variance) for part in parts], (1, 2, 0))
            return SkewNormalMarginals.with_moments(self.weights, means, variances, np.zeros_like(means))
        labels = self.labels_of(name)
        means, variances = self._label_moments[:, labels]
        if self.mixture.strategy == "gaussian":
            mixed = NormalMixture(self.weights, means.T, np.sqrt(variances.T))
            return GaussianMarginals(mixed.mean, mixed.variance)
        moments = blended(self.weights, means, variances, self.label_thirds[labels, None] * variances**3)
        skewed = SkewNormalMarginals.with_moments(self.weights, *moments)
        if self.mixture.strategy != "laplace" or is_quick:
            return skewed
        with running(self.threads):
            return _full_laplace_marginals(self, self.report(self.structure.blocks)[labels], skewed)

    def means(self, blocks: Sequence[Placed]) -> Floats:
        return np.concatenate([self._label_moments[0, self.labels_of(p.block.name)] @ self.weights for p in blocks])

    def _reported_mean(self, component: Fit) -> Floats:
        """Return a component's reported mean (p,), up to a constant. What is reported can depend on θ directly."""
        return component.x + reported(self.structure, self.x, component.theta)

    def variances(self, weights: sparse.csr_array) -> Floats:
        means, variances = np.stack(
            self.map_mixture(lambda fit: (weights @ self._reported_mean(fit), fit.variances(weights))), axis=1
        )
        return NormalMixture(self.weights, means, np.sqrt(variances)).variance

    def covariance(self, weights: sparse.csr_array, allow_large: bool = False) -> Floats:
        means, total = np.empty((self.weights.size, weights.shape[0])), 0.0
        for index, share in enumerate(self.weights):  # in turn, so that one dense matrix is held at a time
            fit = self.mixture_component(index)
            means[index], total = (
                weights @ self._reported_mean(fit),
                total + share * fit.covariance(weights, allow_large),
            )
        deviations = (means - self.weights @ means) * np.sqrt(self.weights)[:, None]
        return np.asarray(total + deviations.T @ deviations)


def tabulated(values: Floats) -> TabulatedMarginals:
    """Return the density of a variable from its quantiles at the normal `SCORES`, which may rise or fall."""
    values = values if values[-1] > values[0] else values[::-1]
    # At a limit, rounding can make neighbours equal.
    kept = np.append(True, values[1:] > np.maximum.accumulate(values)[:-1])
    values, scores = values[kept], SCORES[kept]
    return TabulatedMarginals(values[None], (np.exp(-0.5 * scores**2) / np.gradient(values, scores))[None])


def _full_laplace_marginals(fit: Fit, elements: sparse.csr_array, initial: SkewNormalMarginals) -> TabulatedMarginals:
    """Return the marginals of `elements @ x`, for elements of shape (q, p), by the "laplace" strategy.

    `initial` holds their skew-normal marginals, with the same mixture components. It places each grid, and stands in
    where the rows cannot improve on it.
    """
    problem = fit.problem
    if not isinstance(problem, Problem):
        raise DataContractError(
            'latent_strategy="laplace" needs the rows, and a saved result holds none. Fit it again.'
        )
    low, middle, high = (initial.quantile(p)[:, None] for p in (1e-6, 0.5, 1 - 1e-6))
    # The grid is finest at the middle, where a component with a tiny variance makes a spike.
    steps = np.sinh(np.linspace(-3, 3, _POINTS)) / np.sinh(3)
    grid = middle + steps * np.maximum(np.where(steps < 0, middle - low, high - middle), 1e-12 * abs(middle) + 1e-100)

    def density(index: int) -> Floats:
        skew_normal = SkewNormalMarginals(
            np.ones_like(middle), *(a[:, index, None] for a in (initial.location, initial.scale, initial.shape))
        )
        values = np.array([skew_normal.pdf(column) for column in grid.T]).T
        mode, sites = with_sites(problem, fit.mixture_component(index).mode)
        varying = (
            np.flatnonzero(skew_normal.std > 1e-12 * abs(skew_normal.mean) + 1e-25) if sites else np.zeros(0, np.int64)
        )
        for batch in np.array_split(varying, 1 + varying.size * fit.x.size // _BATCH_NUMBERS) if varying.size else ():
            weights = elements[batch].toarray()
            covariances = mode.factor.solve(weights.T)
            means, sds = weights @ (mode.x + fit.structure.center), np.sqrt(np.vecdot(weights, covariances.T))
            for i, mean, sd, curve in zip(
                batch, means, sds, log_densities(problem, mode, sites or [], covariances, sds), strict=True
            ):
                scores = (grid[i] - mean) / sd
                inside = scores.clip(curve.x[0], curve.x[-1])
                values[i] = np.exp(
                    curve(inside) - np.abs(curve(inside, 1) * (scores - inside)) - 0.5 * (scores - inside) ** 2
                )
        return np.asarray(values / (np.reshape(np.trapezoid(values, grid), (-1, 1)) + 1e-300))

    return TabulatedMarginals(
        grid, np.asarray(sum(weight * density(index) for index, weight in enumerate(fit.weights)))
    )
