"""This module censors a family if its response is an interval, and truncates it at any limits that the user gives."""

import math
from collections.abc import Sequence

from nestla.arguments import check_number
from nestla.errors import ModelValidationError
from nestla.families.base import Family
from nestla.families.censored import Censored
from nestla.families.curves import CurveFamily
from nestla.families.truncated import Limit, Truncated
from nestla.formula.expressions import INTERVAL
from nestla.formula.tree import Node, name

Truncation = Sequence[float | str | None]


def read_truncation(given: object) -> tuple[Limit, ...]:
    """Return the lower and the upper limit, or nothing if there are neither."""
    if given is None:
        return ()
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ModelValidationError(f"truncation must be (low, high), each a number, a column or None, not {given!r}.")
    low, high = map(_limit, given, (-math.inf, math.inf))
    if isinstance(low, float) and isinstance(high, float) and low >= high:
        raise ModelValidationError(f"truncation needs a lower limit below its upper one, not {low:g} and {high:g}.")
    return () if low is None and high is None else (low, high)


def _limit(given: object, open_end: float) -> Limit:
    if isinstance(given, str):
        return name(given)
    if given is None or (isinstance(given, float) and given == open_end):
        return None
    return check_number(given, "A limit of truncation that is not a column's name")


def restricted(family: Family, response: Node, limits: tuple[Limit, ...], is_flexible: bool = False) -> Family:
    """Return the family of the responses as they were seen, or raise an error if it cannot be restricted so."""
    is_censored = response.function == INTERVAL
    if not (limits or is_censored):
        return family
    subject = "truncation=" if limits else "Interval()"
    if is_flexible or family.plain is not family or isinstance(family, CurveFamily):
        kind = "flexible link" if is_flexible else f"{family.model_class} model"
        raise ModelValidationError(f"A {kind} cannot use {subject}, which is for the families of family=.")
    if not (family.has_likelihood and family.is_ordered):
        lack = "distribution" if family.is_ordered else "order among its levels"
        raise ModelValidationError(f"The {family.key} family has no {lack}, so it cannot use {subject}.")
    if limits:
        _require_informative(family, limits[0])
        family = Truncated(family, *limits, link=family.link)
    return Censored(family, link=family.link) if is_censored else family


def _require_informative(family: Family, low: Limit) -> None:
    """Refuse a truncation that leaves a parameter of the family with nothing to describe."""
    if family.scores is not None or (family.key == "bernoulli"):
        raise ModelValidationError(
            f"The {family.key} family cannot use truncation=, since it has only the levels that occur."
        )
    if isinstance(low, float) and low >= 0 and any(each.keyword == "zero_formula" for each in family.auxiliaries):
        raise ModelValidationError(
            f"truncation= hides every zero, which the {family.key} family needs. Use the family of the other responses."
        )
