"""Exchangeable terms give each level of a grouping a random intercept, or random slopes."""

import math
from dataclasses import dataclass, replace
from itertools import chain, combinations, compress

import numpy as np

from nestla.errors import CompilationError, ModelValidationError, listing
from nestla.formula.algebra import Product, expand, products
from nestla.formula.options import Options
from nestla.formula.tree import Node
from nestla.parameters.declared import ESTIMATE, Setting
from nestla.parameters.matrix import CovarianceEntry
from nestla.parameters.parameter import Parameter, Settings
from nestla.parameters.scales import CORRELATION, STANDARD_DEVIATION, LogVariance
from nestla.priors import LKJ
from nestla.terms.base import Block, Term
from nestla.terms.parametric.coding import INTERCEPT, Coding
from nestla.terms.random.group_block import CentredBlock, CorrelatedBlock, IndependentBlock, UnstructuredBlock
from nestla.terms.random.grouping import Grouping
from nestla.terms.structured import StructuredTerm
from nestla.terms.training import Training
from nestla.terms.variables import declared_factors, underlying

# The most correlated effects in a group. The number of hyperparameters grows as the square of this.
MAX_CORRELATED = 20


@dataclass(frozen=True)
class IID(StructuredTerm):
    """An independent N(0, 1/precision) effect for each distinct value of `index`."""

    index: str
    precision: Setting = 1.0

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return self.inputs

    def bind(self, data: Training) -> Block:
        grouping, parameter = Grouping.learn(self.inputs, data), data.variance(self.precision, self.name)
        return IndependentBlock(self.name, grouping, INTERCEPT, [parameter])


@dataclass(frozen=True)
class RandomEffects(Term):
    """The term `(1 + x | g)`, in which the columns of a small formula have coefficients that vary by group."""

    effects: tuple[Product, ...]
    group: Product
    correlated: bool = True
    prefix: str = ""
    tag: str = ""  # The p of (1|p|g). Terms with one tag are correlated with each other.

    functions = ("group",)

    @classmethod
    def from_call(cls, call: Node, prefix: str) -> Term:
        Options(call, ("bs",) if call.function == "s" else ())
        groups = products(call.positional[0]) if len(call.positional) == 1 else []
        if len(groups) != 1 or not groups[0]:
            raise call.error("This takes one grouping column. Write a random slope as (0 + x | group).")
        return cls(((),), groups[0], prefix=prefix)

    @classmethod
    def from_bar(cls, bar: Node, prefix: str) -> list["RandomEffects"]:
        """Return a term for each grouping on the right of a bar, so that `(1 | a/b)` gives two."""
        left, tag = bar.args[0], ""
        if left.kind in ("|", "||"):
            if "||" in (left.kind, bar.kind) or left.args[1].kind not in ("name", "number"):
                raise bar.error("A tag is one word between single bars, as the p of (1 + x|p|group).")
            left, tag = left.args[0], left.args[1].text
        effects, groups = tuple(expand(left)), products(bar.args[1])
        if not effects or not all(groups):
            raise bar.error("A random effect needs an effect before the bar, and a grouping after it.")
        return [cls(effects, group, bar.kind == "|", prefix, tag) for group in groups]

    @property
    def name(self) -> str:  # type: ignore[override]
        effects = [":".join(node.text for node in product) or "1" for product in self.effects]
        spelled = "+".join(effects if () in self.effects else ["0", *effects])
        group = ":".join(node.text for node in self.group)
        return f"{self.prefix}({spelled}{self.tag and '|' + self.tag}{'|' if self.correlated else '||'}{group})"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(underlying(node) for product in (*self.effects, self.group) for node in product)

    @property
    def label_inputs(self) -> tuple[Node, ...]:
        return *map(underlying, self.group), *declared_factors(*chain(*self.effects))

    def bind(self, data: Training) -> Block:
        grouping, coding = Grouping.learn(self.group, data), self._coding(data, centre=False)
        if not 0 < coding.size <= (MAX_CORRELATED if self.correlated else 10 * MAX_CORRELATED):
            raise CompilationError(
                f"{self.name} has {coding.size} effects in each group. It needs at least one, and "
                f"at most {MAX_CORRELATED} can be correlated. For one shared variance write "
                "(1|group:factor)."
            )
        sds, correlations = self._parameter_names(coding, grouping.name)
        whole = f"cor({self.prefix}{grouping.name})"
        lkj = _prior_of_matrix(whole, correlations, len(sds), data.settings) if correlations else None
        typical = 0.25 * data.unit**2 / len(sds)
        if correlations and not (
            lkj or data.settings.is_integrated or any(map(data.settings.mentions, sds + correlations))
        ):
            return self._unstructured(grouping, sds, correlations, typical, data)

        centred = self._centred(sds, correlations, data) if correlations and not lkj else None
        coding = centred or coding
        units = coding.report().diagonal() if self.effects != ((),) else [1.0]
        parameters = [
            replace(data.settings.bind(ESTIMATE, sd, LogVariance(2, unit), math.log(typical)), marginal_share=share)
            for sd, unit, share in zip(sds, units, coding.varying_shares(data), strict=True)
        ]
        if coding.remoteness > 10 and not centred:
            undersmoothed = math.log(coding.remoteness * data.unit**2)
            parameters = [
                replace(parameter, undersmoothed=undersmoothed, lifts_intercepts=True) for parameter in parameters
            ]
        if not correlations:
            return IndependentBlock(self.name, grouping, coding, parameters, self.prefix)
        parameters += [data.settings.bind(ESTIMATE, name, CORRELATION, 0.0) for name in correlations]
        if lkj:
            parameters[len(sds) :] = [replace(parameter, prior=lkj) for parameter in parameters[len(sds) :]]
        kind = CentredBlock if centred or len(correlations) > 1 else CorrelatedBlock
        return kind(self.name, grouping, coding, parameters, self.prefix)

    def _coding(self, data: Training, centre: bool) -> Coding:
        return Coding.learn(self.effects, data, centre)

    def _parameter_names(self, coding: Coding, group: str) -> tuple[list[str], list[str]]:
        """Return the names of the standard deviations, and of any correlations."""
        effects = ["1" if effect == "Intercept" else effect for effect in coding.names]
        pairs = combinations(effects, 2) if self.correlated else ()
        sds = [f"sd({self.prefix}{effect}|{group})" for effect in effects]
        return sds, [f"cor({self.prefix}{a},{b}|{group})" for a, b in pairs]

    def _centred(self, sds: list[str], correlations: list[str], data: Training) -> Coding | None:
        """Return the coding of centred covariates, unless there is none or it would change what a given prior means."""
        coding = self._coding(data, centre=True)
        is_moved = np.diff(coding.report().indptr) > 1
        moved = [*compress(sds, is_moved), *correlations]
        return None if not is_moved.any() or any(map(data.settings.mentions, moved)) else coding

    def _unstructured(
        self, grouping: Grouping, sds: list[str], correlations: list[str], typical: float, data: Training
    ) -> Block:
        """Return a block with a full covariance matrix.

        With no prior on that matrix the model does not depend on the covariates' origins, so they can be centred.
        """
        entry = CovarianceEntry(len(sds), 1e-22 * typical)
        parameters = [
            Parameter(name, scale, start, (-math.inf, math.inf), matrix=entry)
            for names, scale, start in ((sds, STANDARD_DEVIATION, typical), (correlations, CORRELATION, 0.0))
            for name in names
            if data.settings.claim(name) is None
        ]
        return UnstructuredBlock(self.name, grouping, self._coding(data, centre=True), parameters, self.prefix)


def _prior_of_matrix(whole: str, correlations: list[str], width: int, settings: Settings) -> LKJ | None:
    """Return the LKJ prior of a term's correlation matrix, which is given under the name `whole` or any entry's."""
    given = {name: prior for name in (whole, *correlations) if (prior := settings.claim(name)) is not None}
    if lkj := next((prior for prior in given.values() if isinstance(prior, LKJ)), None):
        if any(prior != lkj for prior in given.values()):
            raise ModelValidationError(
                f"{lkj!r} covers a whole matrix, so {listing(given)} cannot have different priors."
            )
        return lkj
    for name in given.keys() - correlations[: width - 1]:
        raise ModelValidationError(
            f"'{name}' can only have an LKJ prior, which covers the whole matrix. Only a correlation with the first "
            "effect can have another."
        )
    return None
