"""One simulation of a design: its data, the true value of each output, and what nestla answers."""

import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from calibration_designs import DESIGNS
from calibration_layouts import Marker
from calibration_responses import HORIZON, TIME

import nestla

SLOPE = 0.5  # of w
LEVEL = 0.95
FEWEST_FOR_AN_INTERCEPT = 100  # With this many groups, a bias in the intercept is large beside its standard error.
_BY_V = [{"w": [0.0], "arm": [0.0], "v": [v]} for v in (1, 0)]  # the rows that two outputs of survival compare

# A cell passes if its intervals miss, or its tests reject a true null, at a rate within these limits.
LIMITS = {"exact": (0.03, 0.07), "cautious": (0.01, 0.07), "band": (0.01, 0.08)}


class Target(NamedTuple):
    truth: Any  # a number, an array (n,) for a band, or None for a test of a true null
    kind: str = "exact"  # a key of LIMITS


class Study(NamedTuple):
    table: pd.DataFrame
    withheld: pd.DataFrame  # one row, without its response
    formula: str
    options: dict[str, Any]
    contrasted: tuple[pd.DataFrame, pd.DataFrame]
    banded: str | None
    targets: dict[str, Target]
    marker: Marker | None = None
    area: pd.DataFrame | None = None


def generator(name: str, seed: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), seed])


def simulate(name: str, seed: int) -> Study:
    """Return a design's study for one seed. Nothing is fitted, so every version of nestla gets the same data."""
    design, rng = DESIGNS[name], generator(name, seed)
    layout, response = design.layout(rng), design.response
    count = layout.columns["arm"].size
    columns = layout.columns | {
        "w": rng.normal(size=count),
        "z": rng.normal(size=count),
        "v": np.arange(count) // 2 % 2,
    }
    eta = (response.intercept or 0.0) + SLOPE * columns["w"] + layout.effect
    drawn = response.draw(rng, eta, columns)
    whole = pd.DataFrame(columns | drawn)
    table, means = whole[:-1], response.mean(eta, columns)

    targets = {"test of arm": Target(None)}
    if response.scale:
        targets["w"] = Target(SLOPE * response.scale)
    if response.intercept is not None and np.max(columns.get("g", 0)) >= FEWEST_FOR_AN_INTERCEPT:
        targets["Intercept"] = Target(response.intercept)
    targets |= {key if value else f"test of {key}": Target(value or None) for key, value in response.further.items()}
    if layout.contrasted == "arm":
        # Held random effects cancel, and those of `arm` are averaged over and symmetric, so the truth is zero.
        contrasted, targets["contrast"] = (table.assign(arm=0.5), table.assign(arm=-0.5)), Target(0.0)
    else:
        # The rows keep their groups, so the truth is conditional on the effects that were drawn.
        contrasted = table.assign(w=table.w + 1), table
        targets["contrast"] = Target((response.mean(eta + SLOPE, columns) - means)[:-1].mean())
    # A mean at a random place on a curve or a map is a random point of its band.
    targets["mean"] = Target(means[-1], "band" if layout.banded else "exact")
    if response.new_response:
        targets["new response"] = Target(
            drawn["y"][count - 1], "cautious" if response.new_response == "discrete" else "exact"
        )
    if layout.banded:
        targets["band"] = Target(layout.effect[:-1] * response.scale, "band")
    if area := layout.area:
        targets["total"] = Target(response.mean((response.intercept or 0.0) + area[1], area[0]).sum())
    if "s(u)" in layout.terms:
        targets["test of s(u)"] = Target(None)
    if marker := layout.marker:
        targets["copy"] = Target(marker.multiplier * response.scale)
    if layout.icc:
        targets["icc"] = Target(layout.icc)
    if design.is_integrated:
        targets["sd(1|g)"] = Target(layout.sd)
    targets |= {output: targets[output]._replace(kind="cautious") for output in design.near_boundary}

    formula = " + ".join([f"{response.left} ~ w + arm", *layout.terms])
    options = {**response.options, **layout.options} | (
        {"hyperparameters": "integrate"} if design.is_integrated else {}
    )
    withheld = whole[-1:].drop(columns=list(drawn.keys() - {"trials"}))
    targets = {output: target for output, target in targets.items() if output not in design.without}
    places = pd.DataFrame(area[0]).assign(w=0.0, arm=0.0) if area else None
    return Study(table, withheld, formula, options, contrasted, layout.banded, targets, marker, area=places)


def fitted(study: Study) -> nestla.Model:
    if not (marker := study.marker):
        return nestla.fit(study.table, study.formula, threads=1, **study.options)
    submodels = {
        "marker": nestla.Submodel(marker.columns, f"y ~ {marker.term}", family="gaussian"),
        "study": nestla.Submodel(study.table, study.formula, **study.options),
    }
    return nestla.fit_joint(submodels, threads=1)["study"]


def answering(study: Study) -> Callable[[str], Any]:
    """Fit the study, and return a function from an output's name to its p-value, or to its lower and upper limits."""
    model = fitted(study)
    is_survival = study.formula.startswith("Surv")

    @cache
    def records() -> dict[str, Any]:
        summary = model.summary()
        return {record["name"]: record for record in [*summary.fixed_effects, *summary.smooth_terms]}

    @cache
    def predicted() -> Any:
        return model.predict(study.withheld, interval=LEVEL, observation="new response" in study.targets)

    def limits(found: Any, prefix: str = "ci") -> tuple[Any, Any]:
        return found[f"{prefix}_lower"], found[f"{prefix}_upper"]

    def answer(output: str) -> Any:
        match output:
            case "contrast":
                return limits(model.contrast(*study.contrasted, times=[TIME] if is_survival else None).iloc[0])
            case "mean" if is_survival:
                return predicted().survival_limits_at([TIME], LEVEL)
            case "mean":
                return limits(predicted(), "mean" if "mean" in predicted() else "p_0")
            case "hazard ratio":
                return limits(model.hazard_ratio(*_BY_V, TIME).iloc[0])
            case "restricted mean":
                return limits(model.contrast(*_BY_V, restricted_mean=HORIZON).iloc[0])
            case "new response":
                return limits(predicted(), "y")
            case "band":
                return limits(model.term_effects(study.banded, at=study.table))
            case "total":
                return limits(model.average(study.area, total=True).iloc[0])
            case "copy":
                return limits(*model.summary().copies)
            case "icc":
                return limits(model.confint(LEVEL, icc=True).iloc[0])
            case "sd(1|g)":
                return [
                    model.hyperparameter_marginals()[output].quantile(p) for p in (0.5 - LEVEL / 2, 0.5 + LEVEL / 2)
                ]
            case _ if output.startswith("test of "):
                # A p-value that is withheld, as under separation, rejects nothing.
                record = records()[output.removeprefix("test of ")]
                return 1.0 if record.get("status") == "separated" else record["p_value"]
            case _:
                return limits(records()[output])

    return answer


def missed(target: Target, answer: Any) -> float:
    """Return 1 for a false rejection or a miss, 0 otherwise, and for a band the share of rows missed. NaN misses."""
    if target.truth is None:
        return float(not np.asarray(answer, dtype=float) >= 1 - LEVEL)
    lower, upper = (np.asarray(limit, dtype=float) for limit in answer)
    return float(1 - np.mean((lower <= target.truth) & (target.truth <= upper)))


class Outcome(NamedTuple):
    """What one simulation adds to each cell of its design."""

    misses: dict[str, list[float]]
    failures: list[str]
    least_p_value: float = 1.0  # which only the null sweep limits


def run_study(name: str, seed: int) -> Outcome:
    """Score every output of one simulation. A failed fit misses in all of them, and a failed output in its own."""
    study, failures = simulate(name, seed), []
    misses = {output: [1.0] for output in study.targets}
    try:
        answer = answering(study)
    except Exception as error:
        return Outcome(misses, [f"seed {seed}, fit: {error!r}"])
    for output, target in study.targets.items():
        try:
            misses[output] = [missed(target, answer(output))]
        except Exception as error:
            failures.append(f"seed {seed}, {output}: {error!r}")
    return Outcome(misses, failures)
