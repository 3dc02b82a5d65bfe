"""The base classes of the families that are built on another family."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.families.base import AuxiliaryParameter, Family, Moments, Observations
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Value
from nestla.parameters.declared import Setting


def of_base(attribute: str) -> Any:
    """Return a property that is the attribute of this name of a family's `base`."""
    return property(lambda self: getattr(self.base, attribute))


@dataclass(frozen=True)
class Derived(Family):
    """A family that has the responses and the settings of its `base`, and may add auxiliary parameters of its `own`."""

    base: Family

    key, links, support, means, inputs, label = map(of_base, ("key", "links", "support", "means", "inputs", "label"))
    weights_divide_dispersion = of_base("weights_divide_dispersion")

    @property
    def own(self) -> tuple[AuxiliaryParameter, ...]:
        return ()

    def setting(self, name: str) -> Setting:
        return self.base.setting(name)

    def estimating(self, names: Iterable[str] | None = None) -> Self:
        return replace(self, base=self.base.estimating(names))

    def read_trials(self, table: Table) -> Floats | float:
        return self.base.read_trials(table)

    def log_constant(self, rows: Observations) -> Value:
        return self.base.log_constant(rows)

    def initial_mean(self, rows: Observations) -> Floats:
        return self.base.initial_mean(rows)


@dataclass(frozen=True)
class Wrapper(Derived):
    """A family that is its `base` in all but what a subclass defines. Any `own` parameters follow the base's."""

    scores, has_intercept, is_jointly_concave = map(of_base, ("scores", "has_intercept", "is_jointly_concave"))
    predictor_scale, cdf_reads_one_auxiliary = map(of_base, ("predictor_scale", "cdf_reads_one_auxiliary"))
    special_cases, has_level_ridge, link_function = map(of_base, ("special_cases", "has_level_ridge", "link_function"))
    is_concave = False

    @property
    def auxiliaries(self) -> tuple[AuxiliaryParameter, ...]:
        return *self.base.auxiliaries, *self.own

    def inner(self, auxiliaries: tuple[Value, ...]) -> tuple[Value, ...]:
        """Return those of the auxiliary parameters that are the base's."""
        return auxiliaries[: len(auxiliaries) - len(self.own)]

    def learned_from(self, response: Node, observed: Source, frequencies: Node | None) -> Self:
        return replace(self, base=self.base.learned_from(response, observed, frequencies))

    def given_constant_fit(
        self, estimates: Mapping[str, float], has_no_noise: bool, moments: Moments, responses: Floats
    ) -> Self:
        return replace(self, base=self.base.given_constant_fit(estimates, has_no_noise, moments, responses))

    def highest(self, rows: Observations) -> Value:
        return self.base.highest(rows)

    def pilot(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        return self.base.pilot(rows, *self.inner(auxiliaries))

    def turning_point(self, rows: Observations, /, *auxiliaries: Value) -> tuple[Value, Value]:
        return self.base.turning_point(rows, *self.inner(auxiliaries))

    def initial_auxiliaries(self, moments: Moments) -> tuple[float, ...]:
        return *self.base.initial_auxiliaries(moments), *np.zeros(len(self.own))

    def auxiliary_from(self, auxiliary: AuxiliaryParameter, eta: Value, moments: Moments) -> Value:
        return self.base.auxiliary_from(auxiliary, eta, moments)

    deviance = Family.minus_twice_log_likelihood
