"""Binds a family to its response, making each auxiliary parameter a hyperparameter or a further predictor."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from nestla.data.table import Table
from nestla.families.base import AuxiliaryParameter, Moments, Observations
from nestla.formula.expressions import numbers
from nestla.model.description import Description
from nestla.numerics.arrays import Floats, require
from nestla.numerics.calculus.jet import Jet, Partials, Value
from nestla.numerics.calculus.traces import Forms, outer_trace, trace
from nestla.parameters.declared import Estimate
from nestla.parameters.parameter import Parameter, Settings
from nestla.parameters.scales import STANDARD_DEVIATION


class Pilot(NamedTuple):
    """A least-squares problem whose solution is a starting value. Both arrays have shape (K, n)."""

    targets: Floats
    weights: Floats


def observe(description: Description, table: Table) -> Observations:
    """Read and check the response of some rows."""
    family, count = description.family, description.frequencies_in(table)
    weight = numbers(description.weights, table) if description.weights else 1.0
    rows = Observations(np.zeros(len(table)), family.read_trials(table), weight, count)
    if (scale := description.sampling_scale) is not None:
        rows = rows._replace(weight=1.0, frequency=count * weight * scale, sampling_weight=weight * scale)
    elif not family.weights_divide_dispersion:
        rows = rows._replace(weight=1.0, frequency=count * weight)
    return family.observed(rows, description.response, table)


class Response:
    """The likelihood as a function of the predictors η, (K, n), and of θ, whose first entries are `parameters`."""

    def __init__(self, description: Description, moments: Moments, parameters: Sequence[Parameter]) -> None:
        """Take a hyperparameter for each of the family's auxiliary parameters that has no predictor."""
        family = self.family = description.family
        self.predictors, self.moments, self.parameters = len(description.predictors), moments, tuple(parameters)
        names = [auxiliary.name for auxiliary in family.auxiliaries]
        self.initial = dict(zip(names, family.initial_auxiliaries(moments), strict=True))
        self.predicted = tuple(description.predicted)
        self.estimated = tuple(auxiliary for auxiliary in family.auxiliaries if auxiliary not in self.predicted)
        require(
            len(self.predicted) + len(self.estimated) == len(names)
            and [auxiliary.scale for auxiliary in self.estimated] == [parameter.scale for parameter in parameters],
            "each parameter of the family needs one predictor, or one hyperparameter on its own scale",
        )
        self.known = [
            k for k, predictor in enumerate(description.predictors) if predictor.offsets and not predictor.terms
        ]
        self.is_quadratic = family.is_least_squares and self.predictors == 1  # in x, so the posterior is normal

    @classmethod
    def learn(cls, description: Description, moments: Moments, settings: Settings, starts: Mapping[str, float]) -> Self:
        """Return the response of a fit. `starts` are working values from a simpler one, which set only `initial`."""
        family, predicted = description.family, description.predicted
        typical = dict(zip(family.auxiliaries, family.initial_auxiliaries(moments), strict=True))
        estimated = (auxiliary for auxiliary in family.auxiliaries if auxiliary not in predicted)
        response = cls(
            description, moments, [_hyperparameter_of(own, typical[own], settings, description) for own in estimated]
        )
        for auxiliary, value in typical.items():
            if auxiliary.scale and auxiliary.name in starts:
                # An estimate on its boundary is no start, but noise can truly be a tiny share of the response's spread.
                lowest = 0 if auxiliary.scale == STANDARD_DEVIATION else value / 100
                start = auxiliary.scale.natural(starts[auxiliary.name])
                is_signed = auxiliary.scale.low < 0
                response.initial[auxiliary.name] = float(start if is_signed else np.clip(start, lowest, value * 100))
        return response

    @property
    def is_least_squares(self) -> bool:
        """Return whether the log-likelihood is a weighted sum of squares over one variance, which is exp(θ₀)."""
        return self.is_quadratic and self.family.has_independent_rows

    @property
    def free(self) -> list[int]:
        """Return the positions in θ of the `parameters` that are not fixed."""
        return [j for j, parameter in enumerate(self.parameters) if parameter.is_free]

    @property
    def initial_predictors(self) -> list[float]:
        """Return a starting value for each predictor but the first."""
        return [
            float(auxiliary.link_function.eta(np.array(self.initial[auxiliary.name]))) for auxiliary in self.predicted
        ]

    @property
    def may_have_several_modes(self) -> bool:
        return self.predictors - len(self.known) > 1 and bool(self.dispersions or not self.family.is_jointly_concave)

    @property
    def has_positive_weights(self) -> bool:
        """Return whether no row can have a negative curvature in η, as an outlier can under an unusual link."""
        return self.family.is_concave and self.family.link == self.family.links[0]

    @property
    def is_indexed(self) -> bool:
        """Return whether the density depends on the predictors only through one function of them, its `index`."""
        return self.family.plain is not self.family

    @property
    def scales(self) -> list[int]:
        """Return the predictors that change how much information the rows have about the mean."""
        numbered = enumerate(self.predicted, 1)
        return [k for k, auxiliary in numbered if auxiliary.keyword and k not in self.known]

    @property
    def noise_predictors(self) -> list[int]:
        """Return the `scales` that a `noise_formula` gives."""
        return [k for k in self.scales if self.predicted[k - 1].keyword == "noise_formula"]

    @property
    def dispersions(self) -> list[int]:
        """Return the `scales` whose parameter REML would estimate if it were constant."""
        return [k for k in self.scales if self.predicted[k - 1].scale and not self.predicted[k - 1].trades_with_mean]

    @property
    def model_class(self) -> str:
        return (self.predictors > 1 and self.family.class_with_noise) or self.family.model_class

    @property
    def default_sampler(self) -> str:
        return self.family.default_sampler if self.model_class == self.family.model_class else "laplace"

    @property
    def plain(self) -> "Response":
        """Return the response whose only predictor is the family's index."""
        plain = copy(self)
        plain.family, plain.predictors, plain.predicted = self.family.plain, 1, ()
        plain.known = []
        plain.initial = {auxiliary.name: self.initial[auxiliary.name] for auxiliary in self.estimated}
        return plain

    def auxiliaries(self, eta: Sequence[Value] | Floats, theta: Sequence[Value] | Floats) -> list[Value]:
        """Return the values of all auxiliary parameters, in the family's order."""
        family = self.family
        values = {
            auxiliary.name: family.auxiliary_from(auxiliary, row, self.moments)
            for auxiliary, row in zip(self.predicted, eta[1:], strict=True)
        }
        values |= {
            auxiliary.name: self.parameters[j].scale.natural(theta[j]) for j, auxiliary in enumerate(self.estimated)
        }
        return [values[name] for name in self.initial]

    def near(self, eta: Floats, theta: Floats) -> Self:
        """Return the response to average over normal predictors with the means `eta`, (K, n)."""
        nearby = copy(self)
        nearby.family = self.family.near(eta[0], *self.auxiliaries(eta, theta))
        return nearby

    def log_density(
        self, rows: Observations, eta: Floats, theta: Floats, order: int, varying: Sequence[int] = ()
    ) -> Jet:
        """Return each row's log density, not weighted by its frequency, with derivatives up to `order`.

        In the jet, variable k is predictor k, and variable ~j is θⱼ for each j in `varying`.
        """
        if self.is_indexed and not varying:
            return self._through(self._index(eta, theta, order), rows, theta)
        predictors = self._variables(eta, order)
        values: list[Value] = list(theta[: len(self.parameters)])
        for j in varying:
            values[j] = Jet.variable(values[j], ~j, order)
        density: Jet = self.family.log_density(rows, predictors[0], *self.auxiliaries(predictors, values))
        return density

    def straightened_density(self, rows: Observations, eta: Floats, theta: Floats) -> Jet:
        """Return the log density with its Gauss-Newton Hessian, which takes the index as linear in the predictors."""
        index = self._index(eta, theta, 1)
        return self._through(Jet(index.value, index.partials, 2), rows, theta)

    def _through(self, index: Jet, rows: Observations, theta: Floats) -> Jet:
        """Return the log density by the chain rule through the index, so that each partial is formed only once."""
        plain = self.plain.log_density(rows, index.value[None], theta, index.order)
        return index.compose(lambda _: iter([plain.value, plain[0], plain[0, 0], plain[0, 0, 0]]))

    def traced(
        self, rows: Observations, eta: Floats, theta: Floats, varying: Sequence[int], forms: Forms
    ) -> tuple[Jet, Callable[[int], Value]]:
        """Return the log density's jet, and a function that gives the derivative of tr(Hessian · forms) in variable j.

        For an indexed family, the chain rule avoids forming the third derivative in every triple of predictors.
        """
        if not self.is_indexed:
            density = self.log_density(rows, eta, theta, 3, varying)
            return density, partial(trace, density, forms)
        index, count = self._index(eta, theta, 3), self.predictors
        plain = self.plain.log_density(rows, index.value[None], theta, 3, varying)
        (outer, outer_gradient), curvature = outer_trace(index, forms, count), trace(index, forms)
        along_index = plain[0, 0, 0] * outer + plain[0, 0] * curvature

        def derivative(j: int) -> Value:
            if j < 0:
                return plain[j, 0, 0] * outer + plain[j, 0] * curvature
            return along_index * index[j] + plain[0, 0] * outer_gradient[j] + plain[0] * trace(index, forms, j)

        partials: Partials = {}
        for own in (~j for j in varying):
            partials |= {(own, k): plain[own, 0] * index[k] for k in range(count)}
            partials |= {(own,): plain[own], (own, own): plain[own, own]}
        return Jet(plain.value, partials, 2), derivative

    def _variables(self, eta: Floats, order: int) -> list[Value]:
        return [row if k in self.known else Jet.variable(row, k, order) for k, row in enumerate(eta)]

    def _index(self, eta: Floats, theta: Floats, order: int) -> Jet:
        predictors = self._variables(eta, order)
        index: Jet = self.family.index(predictors[0], *self.auxiliaries(predictors, theta))
        return index

    def pilot(self, rows: Observations) -> Pilot:
        """Return the starting problem. For a least-squares family it is the likelihood itself, at unit variance."""
        targets, weights = np.empty((2, self.predictors, rows.y.size))
        if self.is_least_squares:
            targets[0], weights[0] = rows.y, rows.weight
        else:
            targets[0], weights[0] = self.family.pilot(rows, *self.initial.values())
        targets[1:], weights[1:] = np.array(self.initial_predictors)[:, None], 1
        weights *= rows.frequency
        return Pilot(targets, weights)


def _hyperparameter_of(
    auxiliary: AuxiliaryParameter, typical: float, settings: Settings, description: Description
) -> Parameter:
    """Return an auxiliary parameter's hyperparameter.

    `typical` sets the default prior, so it must not depend on an earlier fit.
    """
    scale, setting = auxiliary.scale, description.family.setting(auxiliary.name)
    assert scale is not None
    parameter = settings.bind(setting, auxiliary.name, scale, scale.working(typical), is_auxiliary=True)
    if isinstance(setting, Estimate) and not settings.mentions(auxiliary.name):
        parameter = replace(parameter, prior=auxiliary.prior)
    if auxiliary.name in description.vanished:
        return replace(parameter, limits=(parameter.limits[0],) * 2)
    return parameter.within(*sorted(map(scale.working, auxiliary.limits))) if auxiliary.limits else parameter
