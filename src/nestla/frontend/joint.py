"""This module defines `nestla.fit_joint`, which fits several responses that share terms."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nestla.data.spark.reading import opened, within_reach
from nestla.data.spark_frames import MAX_DRIVER_ROWS
from nestla.data.table import Table
from nestla.engines.fitting.joint import fit_submodels
from nestla.errors import ArgumentTypeError, ModelValidationError, concerning, suggestion
from nestla.frontend.copies import with_copies_resolved
from nestla.frontend.fit import as_model, described, fit
from nestla.frontend.memory import in_memory
from nestla.frontend.request import Request
from nestla.numerics.runtime.threads import running
from nestla.parameters.parameter import checked_priors, squeezed
from nestla.results.joint import JointModel

_OF_WHOLE = ("hyperparameters", "method", "max_driver_rows", "threads")  # These keywords of `fit` describe no response.


class Submodel:
    """One response of a joint model: a table, a formula, and any keywords of `fit` that describe a response.

    Its `priors` use its own names, such as `sd(1|id)` or `copy(marker, (1|id))`.
    """

    def __init__(self, data: Any, formula: str, **keywords: Any) -> None:
        known = [name for name in list(inspect.signature(fit).parameters)[2:] if name not in _OF_WHOLE]
        for keyword in (keyword for keyword in keywords if keyword not in known):
            advice = "It is one for the whole model." if keyword in _OF_WHOLE else suggestion(keyword, known)
            raise ArgumentTypeError(f"A Submodel takes no keyword '{keyword}'. {advice}")
        Request.read(formula, **keywords)  # This raises for any mistake that can be found without the other submodels.
        self.data, self.formula, self.keywords = data, formula, keywords

    def __repr__(self) -> str:
        return f"Submodel(formula={self.formula!r})"


def fit_joint(
    submodels: Mapping[str, Submodel],
    *,
    priors: Mapping[str, object] | None = None,
    hyperparameters: str | None = None,
    method: str | None = None,
    max_driver_rows: int = MAX_DRIVER_ROWS,
    threads: int | None = None,
) -> JointModel:
    """Fit several responses together. They share terms through `copy(other, term)`, and tags as in `(1|p|g)`.

    Args:
        submodels: A `Submodel` for each name.
        priors: As in `fit`, under the joint model's names, such as `death:alpha` or `cor(a:1,b:1|id)`.
        hyperparameters: "optimize" is REML. "integrate" averages over their posterior.
        method: "reml", the default, or "ml" for maximum likelihood.
        max_driver_rows: A Spark frame is collected to the driver, and one with more rows than this is refused.
        threads: The most cores to use.
    """
    requests, between = read_requests(submodels, priors, hyperparameters=hyperparameters, method=method)
    tables, observed, descriptions = dict[str, Table](), dict[str, Table](), {}
    notes: dict[str, list[str]] = {name: [] for name in requests}
    with running(threads):
        for name, request in requests.items():
            with concerning(name):
                data = within_reach(submodels[name].data, *request.columns, max_driver_rows)
                with opened(data, *request.columns, max_driver_rows) as rows:
                    *both, descriptions[name] = described(request, in_memory(rows, "A joint model"), notes[name])
            tables[name], observed[name] = both  # type: ignore[assignment]
        joint = fit_submodels(descriptions, observed, between, threads, next(iter(requests.values())).strategy)
    models = {
        name: as_model(
            joint.submodels[name], requests[name], own.formula, own.data, tables[name], notes[name], max_driver_rows
        )
        for name, own in submodels.items()
    }
    return JointModel(joint, models)


def read_requests(
    submodels: Mapping[str, Submodel], priors: Mapping[str, object] | None, **of_whole: Any
) -> tuple[dict[str, Request], dict[str, object]]:
    """Return each submodel's request, with its copies looked up and all its priors, and the priors between them."""
    if (
        not isinstance(submodels, Mapping)
        or not submodels
        or not all(isinstance(s, Submodel) for s in submodels.values())
    ):
        raise ArgumentTypeError("fit_joint takes a Submodel for each name, as in {'a': Submodel(table, 'y ~ x'), ...}.")
    requests, between = {}, checked_priors(priors)
    for name, submodel in submodels.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^\s:`'\"]+( [^\s:`'\"]+)*", name):
            raise ModelValidationError(f"A submodel's name must be text with no colon or quote, and {name!r} is not.")
        request = Request.read(submodel.formula, **of_whole, **submodel.keywords)
        own = {
            key.removeprefix(f"{name}:"): between.pop(key) for key in list(between) if str(key).startswith(f"{name}:")
        }
        for key in set(map(squeezed, own)) & set(map(squeezed, request.priors)):
            raise ModelValidationError(f"'{name}:{key}' has a prior in both fit_joint and its Submodel. Give only one.")
        requests[name] = replace(request, priors={**request.priors, **own})
    return with_copies_resolved(requests), between
