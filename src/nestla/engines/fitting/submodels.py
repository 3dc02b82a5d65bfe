"""A joint fit, and the fit of each of its submodels, which answers as a model of one response does."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.covariance import Covariance
from nestla.engines.fitting.fit import Fit, FitRecord
from nestla.engines.fitting.integrated import IntegratedFit
from nestla.engines.fitting.marginal import MarginalCovariance, MarginalFactor
from nestla.engines.laplace.newton import Mode, Point
from nestla.engines.likelihoods.base import QuadraticApproximation
from nestla.errors import DataContractError, concerning, listing
from nestla.model.joint.problem import JointProblem
from nestla.model.joint.structure import JointStructure
from nestla.model.prior import refusal_alone
from nestla.model.problem import Problem, System
from nestla.numerics.arrays import Floats

Item = TypeVar("Item")


class Share(NamedTuple):
    """What a joint fit keeps of one submodel."""

    system: System
    quadratic: QuadraticApproximation  # its own log-likelihood, at the joint model's estimates
    record: FitRecord  # with its own columns, separation and warnings
    rows: Table | None = None  # those that were fitted, unless it was loaded from a file


class JointFit:
    """The `whole` fit is that of the joint model's coefficients, and `submodels` has the marginal of each response."""

    def __init__(self, whole: Fit, shares: Mapping[str, Share]) -> None:
        assert isinstance(whole.structure, JointStructure)
        self.whole, self.structure, self.shares, whole.joint = whole, whole.structure, shares, self
        kind: Any = _IntegratedSubmodelFit if isinstance(whole, IntegratedFit) else SubmodelFit
        self.submodels: dict[str, SubmodelFit] = {name: kind(self, name, whole) for name in shares}

    def rows_with(self, given: Mapping[str, Table], purpose: str) -> dict[str, Table]:
        """Return the rows of every submodel: the `given` ones, or else those that were fitted."""
        tables = {name: given.get(name, share.rows) for name, share in self.shares.items()}
        if lacking := [name for name, table in tables.items() if table is None]:
            advice = "Ask the joint model, with a table for each name in data=." if any(lacking) else "Pass data=."
            raise DataContractError(
                f"A saved fit holds no rows, and {purpose} needs those of {listing(lacking)}. {advice}"
            )
        return tables  # type: ignore[return-value]

    def problem_on(self, tables: Mapping[str, Table]) -> JointProblem:
        """Return the joint problem on some rows of each submodel, with the fitted bases."""
        problems = {}
        for name, (system, _, _, rows) in self.shares.items():
            with concerning(name):
                is_held = tables[name] is rows and isinstance(system, Problem)
                problems[name] = system if is_held else Problem(system.structure, tables[name], system.aliasing)
        return JointProblem(self.structure, problems)  # type: ignore[arg-type]


class _SubmodelMode(Mode):
    """A submodel's marginal of the joint model's mode. It has no prior of its own, so it cannot start a search."""

    factor: Any

    @property
    def log_marginal_likelihood(self) -> float:
        return float(self.factor.whole.log_marginal_likelihood)

    @property
    def edf(self) -> Floats:
        """Return the share of each coefficient that this submodel's rows determine, which is the diagonal of ΣXᵀWX."""
        return self.problem.pattern.multiply(self.covariance * self.point.quadratic.hessian, np.ones(self.x.size))


class SubmodelFit(Fit):
    """One submodel, under its own names. Its uncertainty is that of the `whole` fit, or of one component of that."""

    def __init__(self, joint: JointFit, name: str, whole: Fit) -> None:
        system, quadratic, own, _ = joint.shares[name]
        self.joint, self.name, self.whole, self.embedding = joint, name, whole, joint.structure.embeddings[name]
        self._factor = MarginalFactor(whole.mode, self.embedding, system.pattern)
        x, theta = self.embedding.local(whole.mode.x, self._factor.scales), whole.theta[self.embedding.parameters]
        point, prior = Point(quadratic._replace(x=x), quadratic.value, 0 * x), system.prior
        mode = _SubmodelMode(system, theta, prior, point, self._factor, 0 * x, 0.0, whole.mode.iterations)  # type: ignore[arg-type]
        record = whole.record._replace(
            column_names=own.column_names,
            zones=own.zones,
            at_boundary=whole.record.at_boundary[self.embedding.parameters],
            separation=own.separation,
            warnings=tuple(dict.fromkeys((*own.warnings, *whole.record.warnings))),
            covariates=own.covariates,
            explained=own.explained,
            concordance=own.concordance,
            theta_uncertainty=None,
        )
        Fit.__init__(self, mode, record, whole.threads)
        self.trace = whole.trace

    @cached_property
    def uncertainty(self) -> Covariance:
        return MarginalCovariance(self.whole.uncertainty, self._factor, len(self.structure.response.parameters))

    @property
    def log_marginal_likelihood(self) -> float:
        return self.whole.log_marginal_likelihood

    @cached_property
    def hyperparameters(self) -> dict[str, float]:
        return self.own(self.whole.hyperparameters)

    def hyperparameter_marginals(self) -> dict[str, Any]:
        return self.own(self.whole.hyperparameter_marginals())

    def own(self, named: Mapping[str, Item]) -> dict[str, Item]:
        """Return, of some items under the joint model's names of hyperparameters, this submodel's under its own."""
        pairs = zip(self.structure.parameters, self.embedding.parameters, strict=True)
        names = {own.name: self.whole.structure.parameters[j].name for own, j in pairs if not own.is_borrowed}
        return {own: named[name] for own, name in names.items() if name in named}

    def as_whole(self) -> Fit:
        """Return the whole fit if this is its only response, and otherwise refuse."""
        if len(self.joint.shares) > 1:
            raise refusal_alone(self.name)
        return self.whole

    def as_estimated(self, coefficients: slice) -> tuple[Fit, slice]:
        first = int(self.embedding.places[coefficients.start])
        return self.whole, slice(first, first + coefficients.stop - coefficients.start)


class _IntegratedSubmodelFit(SubmodelFit, IntegratedFit):
    whole: IntegratedFit

    def __init__(self, joint: JointFit, name: str, whole: IntegratedFit) -> None:
        super().__init__(joint, name, whole)
        mixture, own, self._sites = whole.mixture, self.embedding.parameters, None
        self.mixture = mixture._replace(
            thetas=mixture.thetas[:, own],
            quadratics=[],
            quantiles=mixture.quantiles[:, own],
            priors=self.own(mixture.priors),
            optimised=self.own(mixture.optimised),
            active_bounds=list(self.own(dict.fromkeys(mixture.active_bounds))),
        )

    def mixture_component(self, index: int) -> Fit:
        component = SubmodelFit(self.joint, self.name, self.whole.mixture_component(index))
        component.structure = self.structure  # which may leave terms out
        return component
