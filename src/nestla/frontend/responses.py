"""This module looks at a response to choose its family, and to recognise proportions and rates."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.errors import ModelValidationError, warn
from nestla.families import Binomial, Gamma, Gaussian, Poisson
from nestla.families.base import Family, numeric
from nestla.families.binomial import TrialFamily
from nestla.families.poisson import CountFamily
from nestla.formula.expressions import INTERVAL, evaluate, numbers
from nestla.formula.tree import Node
from nestla.frontend.request import Request
from nestla.numerics.arrays import Ints, snapped

_LOGARITHM = re.compile(r"(?i:log|ln)(?:$|[_. A-Z])|.*[_. ](?i:log|ln)$")
_PROBABILITY_LINKS = ("logit", "probit", "cloglog")
_SILENT_ROUNDING = 1e-3  # A count may be this far from whole without a warning, as in R's binomial family.
# It may be off by this share of itself with one. More admits shorter printed proportions, and more that are not any.
_MOST_ROUNDING = 0.02


class _Census(NamedTuple):
    """A census counts the rows whose response y, or its product with the weight w, has each property."""

    rows: int
    negative: int
    zero: int
    above_one: int
    fractional: int
    fractional_weight: int = 0
    inexact_product: int = 0
    fractional_product: int = 0

    @classmethod
    def of(cls, rows: Source, response: Node, weights: Node | None = None) -> "_Census":
        def count(part: Table) -> Ints:
            return np.sum([cls._counts(response, weights, chunk) for chunk in part.chunks()], axis=0)

        return cls(*rows.gather(count, np.add).tolist())

    @staticmethod
    def _counts(response: Node, weights: Node | None, part: Table) -> Ints:
        y = snapped(numbers(response, part))
        masks = [y < 0, y == 0, y > 1, y != np.rint(y)]
        if weights:
            w = snapped(numbers(weights, part))
            counts = np.rint(y * w)
            excess = np.abs(y * w - counts) - _SILENT_ROUNDING
            masks += [w != np.rint(w), excess > 1e-7 * counts, excess > _MOST_ROUNDING * counts]
        return np.array([y.size, *map(np.count_nonzero, masks)])


def with_counted_response(request: Request, rows: Source, family: Family, notes: list[str]) -> Request:
    """Return the request with proportions or rates replaced by their counts, if the weights are trials or exposures.

    The fit is then exactly that of the counts, and its mean is still that of one trial or one unit of exposure.
    """
    response, weights, is_binomial = request.left.response, request.weights, isinstance(family, TrialFamily)
    can_count = isinstance(family, TrialFamily | CountFamily) and not isinstance(family, Binomial)
    if weights is None or request.trials or not can_count or response.function == INTERVAL:
        return request
    census = _Census.of(rows, response, weights)
    is_impossible = census.negative or (is_binomial and (census.above_one or census.fractional_weight))
    if is_impossible or census.fractional_product or not census.fractional:
        return request
    if census.inexact_product:
        warn(f"'{response.text}' times '{weights.text}' is only nearly whole, and is rounded to give the counts.")
    shares, role = ("proportions", "trials") if is_binomial else ("rates", "exposures")
    notes.append(f"'{response.text}' is read as {shares}, with '{weights.text}' as their {role}.")
    counts = Node("learned", (Node("call", (Node("*", (response, weights)),), "round"),), response.text)
    request = replace(request, left=request.left._replace(response=counts), weights=None)
    if isinstance(family, CountFamily):
        return replace(request, options={**request.options, "family": replace(family, exposure=weights)})
    return replace(request, left=request.left._replace(trials=weights))


def is_signed(lowest: float) -> bool:
    """Return whether the lowest response is negative beyond rounding. That alone makes the guess Gaussian."""
    return bool(lowest < -0.5 or snapped(np.array([lowest]))[0] < 0)


def guess_family(request: Request, rows: Source) -> str:
    """Return the name of the family that `family="auto"` chooses, or raise if the data leave a doubt."""
    response, link, offsets = request.left.response, request.link, request.main.offsets
    if request.trials:
        return Binomial.key
    if is_signed(rows.gather(lambda part: numeric(evaluate(response, part)).min(), min)):
        return Gaussian.key
    census = _Census.of(rows, response, request.weights)

    def doubt(reason: str, **meanings: str) -> ModelValidationError:
        choices = ", or ".join(f"family='{family}' {meaning}" for family, meaning in meanings.items())
        return ModelValidationError(f"The family cannot be guessed: '{response.text}' {reason}. Pass {choices}.")

    if not (census.above_one or census.fractional):
        if offsets and link not in _PROBABILITY_LINKS and not all(node.function == "logit" for node in offsets):
            raise doubt("is 0 or 1 and has an offset", poisson="for a rate of events", binomial="for a probability")
        return Binomial.key
    has_trials = request.weights and not (census.above_one or census.fractional_weight or census.inexact_product)
    if link in _PROBABILITY_LINKS or (has_trials and link != "identity"):
        reason = "may hold proportions" if not census.above_one else f"is not 0 or 1, but has a {link} link"
        raise doubt(reason, binomial="with the trials as weights", beta="for shares", gaussian="for measurements")
    if link == "identity" or not (link or offsets) or (not link and _is_logarithm(response)):
        return Gaussian.key
    has_exposure = bool(offsets) and all(map(_is_logarithm, offsets))
    if not census.fractional:
        if link == "log" or has_exposure:
            return Poisson.key
        reason = "holds whole numbers and has an offset"
        raise doubt(reason, poisson="if that is the log of an exposure", gaussian="if it is a baseline")
    is_like_counts = 2 * census.fractional <= census.rows or (request.weights and not census.inexact_product)
    if is_like_counts or (census.zero if link else has_exposure):
        reason = "may hold rates or adjusted counts"
        raise doubt(reason, poisson="for counts", tweedie="for amounts that can be zero", gaussian="for measurements")
    return Gamma.key if link else Gaussian.key


def _is_logarithm(expression: Node) -> bool:
    """Return whether an expression takes a log, or reads a column that is named as one, such as `log_area`."""
    return any(
        node.function in ("log", "log1p") or (node.kind == "name" and _LOGARITHM.match(node.text))
        for node in expression.walk()
    )
