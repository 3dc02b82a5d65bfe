"""The designs that calibrate tests of terms, adjusted comparisons, likelihood ratios, profiles and sandwich errors.

In each the factors `f` and `h` have no effect, and `w` has a slope.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from calibration_responses import Response, binomial, counts, gamma, gaussian, of_class
from calibration_study import SLOPE, Outcome, Target, generator, missed

import nestla

SD = 0.8  # of the groups, unless a design has another
Fitter = Callable[..., Any]  # from the right side of a formula, and options, to a model
Asked = tuple[Callable[[Fitter], list[Any]], dict[str, Target]]  # the last two fields of a `Question`


class Question(NamedTuple):
    layout: Callable[[np.random.Generator], pd.DataFrame]  # with the `effect` of all but `w`
    response: Response
    answers: Callable[[Fitter], list[Any]]  # a p-value or a pair of limits for each target
    targets: Mapping[str, Target]


def groups(sizes: list[int], rng: np.random.Generator, sd: float = SD, slope_sd: float = 0.0) -> pd.DataFrame:
    """Return groups `g`, between which the three levels of `f` vary. The three of `h` vary within them."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    w, (intercepts, slopes) = rng.normal(size=g.size), rng.normal(0, [[sd], [slope_sd]], (2, len(sizes)))
    f, h = np.array(list("abc"))[[g % 3, np.arange(g.size) % 3]]
    return pd.DataFrame({"g": g, "f": f, "h": h, "w": w, "v": 0, "z": 0.0, "effect": intercepts[g] + slopes[g] * w})


def uneven_noise(count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return single rows whose variance grows with the size of `w`."""
    return groups([1] * count, rng, sd=0.0, slope_sd=1.0)


def terms(random: str, **options: Any) -> Asked:
    """Ask for each term's test, and whether any comparison in a family is significant."""

    def answers(fit: Fitter) -> list[Any]:
        model = fit(f"w + f*h{random}", **options)
        pairs, controlled = model.comparisons("f"), model.comparisons("h", control="a")
        return [*model.anova().p_value[["f", "h", "f:h"]], pairs.p_value.min(), controlled.p_value.min()]

    return answers, {f"test of {name}": Target(None) for name in ["f", "h", "f:h", "all pairs", "against a control"]}


def ratio(small: str, large: str) -> Asked:
    def answers(fit: Fitter) -> list[Any]:
        return [nestla.anova(fit(small), fit(large)).p_value.iloc[1]]

    return answers, {"test of likelihood ratio": Target(None)}


def profile(truths: dict[str, float]) -> Asked:
    def answers(fit: Fitter) -> list[Any]:
        return list(fit("w + f + (1|g)").confint().loc[list(truths), ["ci_lower", "ci_upper"]].to_numpy())

    return answers, {name: Target(truth) for name, truth in truths.items()}


def sandwich(random: str = "", **options: Any) -> Asked:
    def answers(fit: Fitter) -> list[Any]:
        model = fit(f"w + f{random}", **options)
        table = model.coefficients()
        return [table.loc["w", ["ci_lower", "ci_upper"]], table.p_value["f[T.b]"], model.anova().p_value["f"]]

    return answers, {"w": Target(SLOPE), "test of f[T.b]": Target(None), "test of f": Target(None)}


UNEQUAL = [3, 5, 8, 12, 6, 4, 9, 16, 7, 3, 10, 5]
FEW, MANY = partial(groups, UNEQUAL), partial(groups, 3 * UNEQUAL)
ALIKE = partial(groups, [6] * 60, sd=0.0)

QUESTIONS = {
    "anova/gaussian": Question(FEW, gaussian(), *terms(" + (1|g)")),
    "anova/kenward-roger": Question(FEW, gaussian(), *terms(" + (1|g)", ddf="kenward-roger")),
    "anova/poisson": Question(FEW, counts(), *terms(" + (1|g)")),
    "anova/gamma": Question(partial(groups, [4] * 9, sd=0.0), gamma(), *terms("")),
    "ratio/between-groups": Question(FEW, gaussian(), *ratio("w + (1|g)", "w + f + (1|g)")),
    "ratio/poisson-between-groups": Question(FEW, counts(), *ratio("w + (1|g)", "w + f + (1|g)")),
    "ratio/binomial": Question(partial(FEW, sd=0.0), binomial(5), *ratio("w", "w + f")),
    "ratio/variance": Question(ALIKE, gaussian(), *ratio("w", "w + (1|g)")),
    "ratio/random-slope": Question(MANY, gaussian(), *ratio("w + (1|g)", "w + (1 + w|g)")),
    "ratio/poisson-variance": Question(ALIKE, counts(), *ratio("w", "w + (1|g)")),
    "profile/gaussian": Question(FEW, gaussian(), *profile({"sd(1|g)": SD, "sigma": 1.0})),
    "profile/poisson": Question(FEW, counts(), *profile({"sd(1|g)": SD})),
    "sandwich/clusters": Question(partial(FEW, slope_sd=0.5), gaussian(), *sandwich(cluster="g")),
    "sandwich/mixed": Question(partial(MANY, slope_sd=0.5), gaussian(), *sandwich(" + (1|g)", cluster="g")),
    "sandwich/poisson": Question(partial(MANY, sd=0.4), counts(), *sandwich(cluster="g")),
    "sandwich/rows": Question(partial(uneven_noise, 60), gaussian(), *sandwich(robust=True)),
    "sandwich/weibull": Question(partial(MANY, sd=0.0), of_class("weibull"), *sandwich(cluster="g")),
}


def run_question(name: str, seed: int) -> Outcome:
    """Score every output of one simulation. An error misses in all of them."""
    (layout, response, answers, targets), rng = QUESTIONS[name], generator(name, seed)
    table = layout(rng)
    eta = (response.intercept or 0.0) + (SLOPE * table.w + table.effect).to_numpy()
    table = table.assign(**response.draw(rng, eta, table))

    def fit(right: str, **options: Any) -> Any:
        return nestla.fit(table, f"{response.left} ~ {right}", threads=1, **response.options, **options)

    try:
        found = dict(zip(targets, answers(fit), strict=True))
    except Exception as error:
        return Outcome({output: [1.0] for output in targets}, [f"seed {seed}: {error!r}"])
    return Outcome({output: [missed(target, found[output])] for output, target in targets.items()}, [])
