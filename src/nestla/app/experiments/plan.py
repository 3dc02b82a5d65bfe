"""Reading an experiment document into its candidate models and its rules of evaluation."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from nestla.app.documents.models import PREDICTOR_KEYS, read_run_model, require_version
from nestla.app.documents.reader import DocumentSection
from nestla.errors import suggestion
from nestla.formula.expressions import CONSTANTS, names_in
from nestla.frontend.lgm import LGM
from nestla.parameters.declared import Hyperparameter
from nestla.results.declarative import conditional_engine
from nestla.terms.base import Predictor

BENCHMARK = "persistence"


@dataclass(frozen=True)
class Evaluation:
    horizons: list[int]
    origins: dict[str, Any]
    window: dict[str, Any]
    interval_levels: list[float]
    max_abs_coverage_error: float
    rmse_tie_tolerance: float


@dataclass(frozen=True)
class Plan:
    candidates: dict[str, LGM]
    foresight: dict[str, float]  # for each covariate in use, how many times ahead it is known
    evaluation: Evaluation
    config: dict[str, Any]
    engine: str | None  # if the document names one


def read_plan(document: DocumentSection) -> Plan:
    require_version(document, 2, "experiment")
    document.expect(["schema_version", "data", "model", "candidates", "evaluation"], ["inference"])
    data = document.section("data").expect(["time", "response"], ["panel", "covariates"])
    inference = document.section("inference").expect([], ["engine", "allow_large_dense", "hyperparameters"])
    shared = inference.section("hyperparameters").expect([], ["strategy", "optimize"])
    shared.word("strategy", "empirical_bayes")
    base, resolved = read_run_model(document, data, document.section("model"))
    if base.likelihood.outcomes:
        raise document.error("a censored time cannot be scored as a forecast, so experiments take no survival model.")
    engine = inference.word("engine", conditional_engine(base.likelihood))
    candidates: dict[str, LGM] = {}
    for section in document.sections("candidates"):
        name = section.expect(["name"], ["overrides", "optimize"]).get("name", str)
        if name in (*candidates, BENCHMARK):
            raise section.error(f"the name '{name}' is taken.")
        overrides = section.section("overrides").expect([], [*PREDICTOR_KEYS, "sigma"]).content
        merged = section.inner("overrides", document.section("model").content | overrides)
        model, owner = read_run_model(document, data, merged)[0], section if "optimize" in section else shared
        candidates[name] = _estimating(model, owner.section("optimize"), name) if "optimize" in owner else model
    if not candidates:
        raise document.error("'candidates' needs at least one.")
    evaluation = _read_evaluation(document.section("evaluation"))
    settings = {"engine": engine, "allow_large_dense": inference.get("allow_large_dense", bool, False)}
    filled = {"model": resolved, "inference": inference.content | settings, "evaluation": asdict(evaluation)}
    foresight = _foresight(data.section("covariates"), candidates)
    return Plan(candidates, foresight, evaluation, document.content | filled, engine if "engine" in inference else None)


def _estimating(model: LGM, optimize: DocumentSection, candidate: str) -> LGM:
    """Return the model with the parameters under `optimize` turned into bounded hyperparameters."""
    parts: list[Any] = [model.likelihood, *model._effects]
    slots = {f"{part.name}.precision": place for place, part in enumerate(parts) if hasattr(part, "precision")}
    slots |= {"sigma": 0} if hasattr(model.likelihood, "sigma") else {}
    if not optimize.content:
        raise optimize.error("name at least one parameter, or remove the key.")
    for name in optimize.content:
        if name not in slots:
            raise optimize.error(f"the candidate '{candidate}' has no parameter '{name}'. {suggestion(name, slots)}")
        keys = ("initial", "lower", "upper")
        bounds = optimize.section(name).expect(keys)
        initial, lower, upper = (bounds.get(key, float) for key in keys)
        if not (0 < lower <= initial <= upper < np.inf and lower < upper):
            raise bounds.error("the values must be positive, with lower <= initial <= upper and lower < upper.")
        inside = float(np.clip(initial, np.nextafter(lower, upper), np.nextafter(upper, lower)))
        declared = Hyperparameter(name, inside, lower=lower, upper=upper)
        parts[slots[name]] = replace(parts[slots[name]], **{name.rpartition(".")[2]: declared})
    return replace(model, likelihood=parts[0], predictor=Predictor(tuple(parts[1:])))


def _foresight(covariates: DocumentSection, candidates: dict[str, LGM]) -> dict[str, float]:
    """Return, for each declared covariate in use, how many steps ahead its value is known."""
    declared = {}
    for name in covariates.content:
        section = covariates.section(name)
        reach = section.choice(
            "availability", {"known_future": np.inf, "observed_with_lag": None, "unavailable_future": 0}
        )
        section.expect(["availability", "lag"] if reach is None else ["availability"])
        declared[name] = section.get("lag", int, reach)
    used = [
        name
        for model in candidates.values()
        for name in names_in(*model._effects[0].inputs)
        if name not in (model.response, *model._keys) and (name in declared or name not in CONSTANTS)
    ]
    for name in (name for name in used if name not in declared):
        raise covariates.error(f"declare '{name}', as in '{name}: {{availability: known_future}}'.")
    # Only the covariates of fixed effects must be declared, but a declaration applies to any effect that reads one.
    read = [
        name for model in candidates.values() for name in model._columns if name not in (model.response, *model._keys)
    ]
    return {name: declared[name] for name in read if name in declared}


def _read_evaluation(section: DocumentSection) -> Evaluation:
    section.expect(["horizons", "origins"], Evaluation.__dataclass_fields__)
    horizons, levels = section.get("horizons", list), section.get("interval_levels", list, [0.5, 0.8, 0.95])
    origins, window = section.section("origins").expect([], ["last", "values"]), section.section("window")
    kind = window.word("type", "expanding", "rolling")
    window.expect(["length"] if kind == "rolling" else [], ["type"])
    error, tolerance = (
        section.get("max_abs_coverage_error", float, 0.15),
        section.get("rmse_tie_tolerance", float, 1e-9),
    )
    rules = {
        "'horizons' must be distinct positive whole numbers.": _are_distinct(horizons, int, np.inf),
        "'interval_levels' must be distinct numbers between 0 and 1.": _are_distinct(levels, float, 1),
        "'origins' needs either a positive 'last' or a list of 'values'.": len(origins.content) == 1
        and (origins.get("last", int, 0) > 0 or origins.get("values", list)),
        "the 'length' of a window must be at least 2.": window.get("length", int, 2) >= 2,
        "'max_abs_coverage_error' and 'rmse_tie_tolerance' cannot be negative.": min(error, tolerance) >= 0,
    }
    for rule in (rule for rule, holds in rules.items() if not holds):
        raise section.error(rule)
    return Evaluation(horizons, origins.content, window.content | {"type": kind}, levels, error, tolerance)


def _are_distinct(values: list[Any], kind: type[float], below: float) -> bool:
    return all(type(value) is kind and 0 < value < below for value in values) and 0 < len(values) == len(set(values))
