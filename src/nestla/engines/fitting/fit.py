"""A fit is a Gaussian approximation to the coefficients' posterior, at the estimated hyperparameters."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from datetime import tzinfo
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from nestla.data.files.cells import Reading
from nestla.data.spark_frames import MAX_DRIVER_ROWS
from nestla.data.table import Table
from nestla.engines.fitting.adjustment import Adjustment
from nestla.engines.fitting.breslow import StepBaseline
from nestla.engines.fitting.covariance import Covariance, Variances
from nestla.engines.fitting.sandwich import Sandwich
from nestla.engines.fitting.separation import Separation
from nestla.engines.laplace.correction import ThetaUncertainty
from nestla.engines.laplace.ml import Maximum
from nestla.engines.laplace.newton import Mode
from nestla.engines.likelihoods.choice import pass_likelihood_of
from nestla.errors import DenseReferenceLimitError, UnknownNameError, suggestion
from nestla.model.covariates import CovariateSummary
from nestla.model.layout import Placed
from nestla.model.problem import Problem
from nestla.model.reporting import reported, reported_jacobian
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.calculus.jet import Jet, Value
from nestla.numerics.marginals.base import LatentMarginals
from nestla.numerics.marginals.gaussian import GaussianMarginals
from nestla.numerics.runtime.threads import running
from nestla.numerics.runtime.trace import Event
from nestla.parameters.parameter import squeezed

Result = TypeVar("Result")

MAX_DENSE_SIZE = 4096  # a larger dense covariance would serve more models, and take over 128 MiB
# An auxiliary parameter is drawn with at most this sd on its working scale. A higher limit carries more of its
# uncertainty into simulations, and trusts the normal approximation further than it holds near a boundary.
_WIDEST_DRAWN_SD = 0.5


class Conventions(NamedTuple):
    """These say what a fit's answers mean. A saved fit keeps the conventions that it was saved with."""

    takes_theta_as_known: bool = False  # Limits are then normal, but for a summary's, which have n - edf degrees.
    mean_is_expectation: bool = False  # After integration a predicted mean is then the posterior mean, not the median.
    holds_random_effects: bool = False  # An average then takes every random effect as equal to its estimate.
    tests_smooths_whole: bool = False  # A smooth's line and its curvature then share one variance in its test.
    shows_stratum_offsets: bool = False  # A summary then lists the offsets between baselines as fixed effects.


class Explained(NamedTuple):
    """These are a fit's R² by kind, and its intraclass correlations by grouping."""

    r_squared: dict[str, float]
    icc: dict[str, float]


class FitRecord(NamedTuple):
    """This records what happened in a fit, beyond the posterior that it found."""

    column_names: list[str]
    zones: dict[str, tzinfo | None]
    at_boundary: Mask
    evaluations: int
    is_exact_optimum: bool
    separation: Separation | None = None
    warnings: tuple[str, ...] = ()  # each was given during the fit, and is a note in the summary
    theta_uncertainty: ThetaUncertainty | None = None
    sandwich: Sandwich | None = None
    conventions: Conventions = Conventions()
    estimator_notes: tuple[str, ...] = ()  # for the summary, if the estimator is not the default one
    is_joint_mode: bool = True
    adjustment: Adjustment | None = None
    covariates: Mapping[str, CovariateSummary] = {}
    explained: Explained | None = None  # computed when it is first asked for, or saved
    concordance: float | None = None  # the same
    baseline: StepBaseline | None = None  # that of a Cox model

    @property
    def has_sandwich(self) -> bool:
        return bool(self.sandwich or (self.adjustment and self.adjustment.clusters))

    def given_theta(self) -> "FitRecord":
        """Return the record for a fit whose covariance is Σ alone."""
        conventions = self.conventions._replace(takes_theta_as_known=True)
        return self._replace(theta_uncertainty=None, sandwich=None, adjustment=None, conventions=conventions)


class Fit:
    """A fit reports means and variances for the blocks' labels, in the order of the model's terms."""

    input_rows = 0  # in the table that the user gave, with those that were not fitted
    max_driver_rows = MAX_DRIVER_ROWS
    trace: tuple[Event, ...] = ()
    joint: Any = None  # the `JointFit` of which it is the whole or a submodel
    maximum: Maximum | None = None  # of the likelihood, once it has been found
    reading: Reading | None = None  # how the command line read the file of the training rows

    def __init__(self, mode: Mode, record: FitRecord, threads: int | None = None) -> None:
        self.mode, self.record, self.threads = mode, record, threads
        self.problem, self.theta, self.structure = mode.problem, mode.theta, mode.problem.structure
        self.family = self.structure.response.family
        self.x = mode.x + self.structure.center

    @cached_property
    def edf(self) -> Floats:
        with running(self.threads):
            edf = self.mode.edf
        for placed in self.structure.in_role("nuisance"):
            edf[placed.coefficients] = 0
        return edf

    @cached_property
    def uncertainty(self) -> Covariance:
        """Return the covariance from which every standard error and degree of freedom comes."""
        record, description = self.record, self.structure.description
        is_corrected = description.is_corrected and not description.is_integrated
        of_theta = (is_corrected and record.theta_uncertainty) or ThetaUncertainty.none(self.problem)
        is_conditional = record.conventions.takes_theta_as_known or not is_corrected
        return Covariance(self.mode, of_theta, record.sandwich, is_conditional, record.adjustment)

    @property
    def theta_jets(self) -> list[Value]:
        """Return θ, in which each auxiliary parameter j that is uncertain is the variable `~j` of a Jet."""
        varying = self.uncertainty.auxiliaries
        return [Jet.variable(value, ~j, 1) if j in varying else value for j, value in enumerate(self.theta)]

    @cached_property
    def _reported_jacobian(self) -> tuple[sparse.csr_array, Floats]:
        return reported_jacobian(self.structure, self.x, self.theta)

    def _in_theta(self, weights: sparse.csr_array) -> Floats:
        """Return the gradients (q, m) in θ of reported values whose gradients in x are the `weights`, (q, p)."""
        in_auxiliaries = weights @ self._reported_jacobian[1]
        return np.pad(in_auxiliaries, ((0, 0), (0, self.theta.size - in_auxiliaries.shape[1])))

    @property
    def log_marginal_likelihood(self) -> float:
        return self.mode.log_marginal_likelihood

    @property
    def weights(self) -> Floats:
        """Return the weights of the mixture components. A fit at one θ is its own only component."""
        return np.ones(1)

    @property
    def thetas(self) -> Floats:
        return self.theta[None]

    def mixture_component(self, index: int) -> "Fit":
        return self

    def map_mixture(self, function: Callable[["Fit"], Result]) -> list[Result]:
        """Return the value of a function for each mixture component."""
        with running(self.threads):
            return [function(self)]

    @property
    def label_count(self) -> int:
        return sum(placed.block.label_count for placed in self.structure.blocks)

    def read(self, data: Any, names: Iterable[str], optional: Collection[str] = (), copy: bool = True) -> Table:
        """Read some columns of a user's table, converting dates to the time zones of the training columns."""
        table, zones = Table.read(data, names, optional, copy), self.record.zones
        columns = {name: own.read_as_in(zones[name]) if name in zones else own for name, own in table.columns.items()}
        return Table(columns, table.positions)

    @property
    def covariate_names(self) -> list[str]:
        """Return the names of the columns that prediction needs."""
        known = set(self.record.column_names)
        return [name for name in self.structure.description.covariate_names if name in known]

    @cached_property
    def hyperparameters(self) -> dict[str, float]:
        """Return every hyperparameter on its natural scale, fixed ones included."""
        return self.read_theta(self.theta)

    def hyperparameter_marginals(self) -> Mapping[str, LatentMarginals]:
        return {}

    def read_theta(self, theta: Floats) -> dict[str, float]:
        """Convert θ, of shape (m,), to named hyperparameters on their natural scales."""
        own = self.structure.response.parameters
        shown = self.family.reported_thetas(theta[None, : len(own)])[0]
        values = [float(p.scale.natural(value)) for p, value in zip(own, shown, strict=True)]
        for block, _, _, parameters in self.structure.blocks:
            values += block.estimates(theta[parameters])
        return {parameter.name: value for parameter, value in zip(self.problem.parameters, values, strict=True)}

    def without(self, components: Collection[str]) -> "Fit":
        """Return a copy of the fit whose predictions leave out some components of terms."""
        reduced = copy(self)
        reduced.uncertainty = self.uncertainty  # so that its factors are computed only once
        reduced.structure = self.structure.without(components)
        return reduced

    def find(self, name: str) -> Placed:
        """Return the block with this name, ignoring spaces."""
        blocks = {squeezed(placed.block.name): placed for placed in self.structure.blocks}
        if (placed := blocks.get(squeezed(name))) is None:
            raise UnknownNameError(
                f"The model has no term '{name}'. {suggestion(name, [p.block.name for p in blocks.values()])}"
            )
        return placed

    def as_whole(self) -> "Fit":
        """Return the fit whose likelihood is that of this one's response alone."""
        return self

    def as_estimated(self, coefficients: slice) -> tuple["Fit", slice]:
        """Return the fit whose prior covers some coefficients of one block, and their place in it."""
        return self, coefficients

    def hidden_part(self, name: str) -> sparse.csr_array | None:
        """Return the matrix that maps x to a hidden part of a block, if `name` is `<block>.<part>`."""
        owner, _, part = squeezed(name).rpartition(".")
        for block, _, coefficients, parameters in self.structure.blocks:
            own = block.hidden_part(part, self.theta[parameters]) if squeezed(block.name) == owner else None
            if own is not None:
                return own @ sparse.eye_array(self.x.size, format="csr")[coefficients]
        return None

    def report(self, blocks: Sequence[Placed]) -> sparse.csr_array:
        """Return the Jacobian of some blocks' labelled values in x, of shape (labels, p)."""
        jacobian = self._reported_jacobian[0]
        parts = [
            jacobian[p.coefficients] if p.block.report is None else p.block.report @ jacobian[p.coefficients]
            for p in blocks
        ]
        return sparse.csr_array(sparse.vstack(parts))

    def labels_of(self, name: str | None) -> slice:
        """Return the positions of one block's labels among all labels."""
        if name is None:
            return slice(None)
        block, blocks = self.find(name).block, [placed.block for placed in self.structure.blocks]
        start = sum(earlier.label_count for earlier in blocks[: blocks.index(block)])
        return slice(start, start + block.label_count)

    def marginals(self, name: str | None = None, is_quick: bool = False) -> LatentMarginals:
        """Return the marginals of one block's labels, or of all.

        With `is_quick`, skip the full-Laplace marginals, which need the training data.
        """
        if name is not None and (weights := self.hidden_part(name)) is not None:
            return GaussianMarginals(weights @ self.x, self.variances(weights))
        blocks = self.structure.blocks if name is None else [self.find(name)]
        return GaussianMarginals(self.means(blocks), self.variances(self.report(blocks)))

    def means(self, blocks: Sequence[Placed]) -> Floats:
        """Return the estimates of some blocks' labelled values."""
        values = reported(self.structure, self.x, self.theta)
        return np.concatenate([placed.block.labelled(values[placed.coefficients]) for placed in blocks])

    def variances(self, weights: sparse.csr_array) -> Floats:
        """Return the variance of each entry of `weights @ x`, for weights of shape (q, p), without forming Σ."""
        return self.differentiated_variances(weights, with_derivatives=False).values

    def differentiated_variances(self, weights: sparse.csr_array, with_derivatives: bool = True) -> Variances:
        """Return those variances at this θ alone, with the derivatives that give their degrees of freedom."""
        with running(self.threads):
            return self.uncertainty.variances(weights, self._in_theta(weights), with_derivatives)

    def covariance(self, weights: sparse.csr_array, allow_large: bool = False) -> Floats:
        """Return the dense covariance of `weights @ x`, for weights of shape (q, p)."""
        count = weights.shape[0]
        if not allow_large and (count > MAX_DENSE_SIZE or count * self.x.size > 2**26):
            raise DenseReferenceLimitError(
                f"The dense covariance of {count:,} coefficients is too large: the limits are "
                f"{MAX_DENSE_SIZE:,} and 512 MiB. Marginals, linear combinations and predictions "
                "work at any size."
            )
        with running(self.threads):
            covariance = self.uncertainty.among(weights.T.toarray(), self._in_theta(weights).T)
        return np.asarray((covariance + covariance.T) / 2)

    def is_aliased(self, placed: Placed) -> Mask:
        """Mark the labels of a block that depend only on aliased coefficients, which are held at zero."""
        estimated = np.ones(self.x.size)
        estimated[self.problem.aliasing.coefficients] = 0
        report, own = placed.block.report, estimated[placed.coefficients]
        return np.asarray((own if report is None else abs(report) @ own) == 0)

    def aliased_names(self) -> list[str]:
        fixed = self.structure.in_role("fixed")
        return [
            placed.block.coefficient_names()[i] for placed in fixed for i in np.flatnonzero(self.is_aliased(placed))
        ]

    @property
    def engine(self) -> str:
        return "exact_gaussian" if self.structure.response.is_quadratic else "laplace"

    @property
    def log_likelihood(self) -> float:
        quadratic, bounds = self.mode.point.quadratic, self.structure.columns.bounds
        return float(
            quadratic.value - (bounds.log_prior(quadratic.x) if bounds else 0) + self.problem.totals.log_constant
        )

    @cached_property
    def deviance(self) -> float:
        assert isinstance(self.problem, Problem)  # a saved fit comes with its deviance
        with running(self.threads):
            return pass_likelihood_of(self.problem).deviance(self.mode.x, self.theta)


def approximate_draws(fit: Fit, count: int, seed: int) -> tuple[Floats, Floats]:
    """Draw from the Gaussian approximation. Return x, of shape (p, count), and θ, of shape (count, m)."""
    rng = np.random.default_rng(seed)
    x, chosen = rng.standard_normal((fit.x.size, count)), rng.choice(fit.weights.size, count, p=fit.weights)
    thetas, auxiliaries = np.empty((count, fit.theta.size)), len(fit.structure.response.parameters)
    for index in np.unique(chosen):
        component, own = fit.mixture_component(index), chosen == index
        uncertainty = component.uncertainty
        errors, of_theta = uncertainty.draws(x[:, own], rng)
        sds = np.sqrt(uncertainty.with_theta[fit.x.size :].diagonal()[:auxiliaries])
        x[:, own], thetas[own] = component.x[:, None] + errors, uncertainty.widening.theta
        thetas[own, :auxiliaries] += of_theta[:auxiliaries].T / np.maximum(sds / _WIDEST_DRAWN_SD, 1)
    return x, thetas
