"""Whether seeded random models converge unaided, to an optimum that three other starting points do not beat."""

import argparse
import signal
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import random_families
import random_survival
from random_data import RESPONSES, Case, random_case

import nestla
from nestla.engines.laplace.ml import objective_near
from nestla.engines.laplace.newton import Mode
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.reml import estimate, marginalised
from nestla.model.problem import Problem
from nestla.numerics.runtime.threads import running

TOLERANCE = 0.1  # in log marginal likelihood
STARTS, FARTHEST = 3, 5.0  # each starts up to this far from the default, in every log variance and logit
PATIENCE = 120  # seconds of processor time for all that is done with one model
FURTHER = random_families.RESPONSES | random_survival.RESPONSES


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def other_start(problem: Problem, rng: np.random.Generator) -> dict[str, float]:
    starts = {}
    for parameter in filter(lambda parameter: parameter.is_free, problem.parameters):
        change = rng.uniform(-FARTHEST, FARTHEST)
        moved = parameter.start * np.exp(change) if parameter.matrix else parameter.start + change
        starts[parameter.name] = float(np.clip(moved, *parameter.limits))
    return starts


def judge_optimum(model: nestla.Model, seed: int) -> Outcome:
    """The other starts search the same problem, with the bases and meshes that the fit ended on."""
    fit, rng, lead = model._fit, np.random.default_rng(seed), 0.0

    def value(near: Mode) -> float:
        objective = Objective(fit.problem) if fit.record.is_joint_mode else objective_near(fit.problem, fit.mode)
        return -objective.derivatives(objective.mode(near.theta, near.x, 1e-6)).value

    for _ in range(STARTS):
        with running(1), suppress(nestla.InferenceError):
            other = marginalised(fit.problem, estimate(fit.problem, other_start(fit.problem, rng)))
            if other.is_exact_optimum:
                lead = max(lead, value(other.mode) - value(fit.mode))
    if lead > TOLERANCE:
        return Outcome("beaten", f"by {lead:.2f}")
    return Outcome("best" if fit.record.is_exact_optimum else "short of a singular Hessian")


def predictions(model: nestla.Model, case: Case) -> np.ndarray:
    rows = case.table[case.table[case.options["frequencies"]] > 0] if "frequencies" in case.options else case.table
    predicted = model.predict(rows[:50], interval=0.9)
    if isinstance(predicted, nestla.SurvivalPrediction):
        return np.array(predicted.survival_limits_at([rows.exit.median()]))
    return predicted.filter(["eta", "mean", "effective_se"]).to_numpy()


def judge_use(model: nestla.Model, case: Case) -> Outcome:
    """All that is read from a fit must be finite, and the same once it is saved and loaded."""
    summary, predicted = model.summary(), predictions(model, case)
    str(summary)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "model.npz")
        reloaded = predictions(nestla.load(path), case)
    numbers: dict[str, Any] = {
        "predictions": predicted,
        "summary": [summary.edf_total, summary.log_likelihood, summary.reml_score, *model.hyperparameters.values()],
    }
    if model._fit.family.has_independent_rows:
        numbers["criteria"] = [model.criteria.dic, model.criteria.waic, model.criteria.log_cpo_sum]
    if broken := [name for name, values in numbers.items() if not np.isfinite(values).all()]:
        return Outcome("not finite", ", ".join(broken))
    return Outcome("usable" if np.allclose(predicted, reloaded, rtol=1e-6, atol=0) else "changed by saving")


def run(case: Case, seed: int, hyperparameters: str, uses: bool) -> Outcome:
    signal.setitimer(signal.ITIMER_PROF, PATIENCE)
    try:
        model = nestla.fit(case.table, case.formula, hyperparameters=hyperparameters, threads=1, **case.options)
        return judge_use(model, case) if uses else judge_optimum(model, seed)
    except TimeoutError:
        return Outcome("too slow")
    except nestla.NestlaError as error:
        return Outcome("failed" if isinstance(error, nestla.InferenceError) else "refused", str(error))
    except Exception as error:
        return Outcome("crashed", repr(error))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def give_up(*_: object) -> None:
    raise TimeoutError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument(
        "--use", choices=["optimize", "integrate"], help="read and save such fits, with no other starts"
    )
    parser.add_argument("--families", nargs="*", choices=FURTHER, help="draw from these further families, or from all")
    arguments, counts, responses = parser.parse_args(), Counter[str](), RESPONSES
    if arguments.families is not None:
        responses = [FURTHER[name][0] for name in arguments.families or FURTHER]
    signal.signal(signal.SIGPROF, give_up)
    warnings.simplefilter("ignore", nestla.NestlaWarning)
    warnings.simplefilter("error", RuntimeWarning)
    for seed in range(arguments.first, arguments.first + arguments.models):
        case = random_case(seed, responses)
        outcome = run(case, seed, arguments.use or "optimize", bool(arguments.use))
        counts[outcome.verdict] += 1
        if outcome.verdict not in ("best", "usable"):
            print(f"{seed}: {case}\n    {outcome.verdict} {outcome.detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main()
