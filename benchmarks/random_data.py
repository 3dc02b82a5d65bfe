"""A model and its table for each seed, mixing every family, class and term, at many sizes and scales."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from class_data import CLASSES
from scipy.special import expit, ndtr, ndtri
from workloads import counties

_LONG_ROWS, _LONG_SHARE = 80_000, 0.015  # long enough to start from a sample of the rows


class Case(NamedTuple):
    table: pd.DataFrame
    formula: str
    options: dict[str, Any]

    def __str__(self) -> str:
        shown = ", ".join(f"{key}={value!r}" for key, value in self.options.items() if key != "graphs")
        return f"{len(self.table):,} rows, {self.formula}, {shown}"


class Study:
    """The columns and options of a case, which grow as its terms are drawn."""

    largest_count = 1e5  # the limit of a count's typical mean

    def __init__(self, rng: np.random.Generator, rows: int) -> None:
        self.rng, self.rows = rng, rows
        self.columns: dict[str, Any] = {}
        self.options: dict[str, Any] = {}
        self.further_terms = ""  # those that the response adds to the formula
        self._common = rng.normal(size=rows) * self.choose(0, 0, 1)  # which makes the covariates correlated

    def choose(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def between(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def unit(self) -> float:
        return self.choose(1.0, self.between(1e-6, 1e9))

    def add(self, letter: str, values: Any) -> str:
        self.columns[name := f"{letter}{len(self.columns)}"] = values
        return name

    def covariate(self, unit: float | None = None) -> tuple[str, np.ndarray]:
        """A column that may be skewed, rounded, scaled and shifted, and the uniform values behind it."""
        score = self._common + self.rng.normal(size=self.rows)
        score /= score.std()
        seen = self.choose(ndtr(score), ndtr(score), score, np.exp(score), np.round(3 * score))
        return self.add("x", (seen + self.choose(0, 0, 10, 2000)) * (unit or self.unit())), ndtr(score)

    def levels(self, most: float, least: int = 3) -> np.ndarray:
        """Codes of groups of uneven sizes."""
        count = int(self.between(least, max(most, least) + 1))
        return self.rng.choice(count, self.rows, p=self.rng.dirichlet(np.full(count, self.choose(2, 50))))

    def factor(self, most: float, least: int = 3) -> tuple[str, np.ndarray]:
        codes = self.levels(most, least)
        return self.add("g", np.char.add("level", codes.astype(str))), codes

    def true_predictor(self, terms: str, effect: np.ndarray) -> np.ndarray:
        """Return the predictor that responses are drawn from. Here the terms need not be able to express it."""
        return effect

    def effects(self, codes: np.ndarray) -> np.ndarray:
        return self.rng.normal(size=codes.max() + 1)[codes]

    def curve(self, u: np.ndarray) -> np.ndarray:
        wave = np.sin(self.between(2, 20) * u + self.rng.uniform(0, 6))
        return self.choose(wave, wave, u, np.exp(-np.square((u - 0.4) / 0.1)), np.exp(4 * u))

    def times(self, most: int = 500) -> tuple[str, np.ndarray]:
        count = int(self.between(10, min(max(self.rows, 11), most)))
        codes = self.rng.permutation(self.rows) % count
        return self.add("t", codes + self.choose(0, 1990)), codes

    def areas(self, most: int = 300) -> tuple[str, str, np.ndarray]:
        """A column, the option that names its graph, and a field on that."""
        count = int(self.between(8, min(self.rows, most)))
        graph, field = counties(count, self.rng)
        name = self.add("r", codes := self.rng.permutation(self.rows) % count)
        self.options.setdefault("graphs", {})[f"map_{name}"] = graph
        return name, f"graph=map_{name}", field[codes] + self.choose(0, 0.5) * self.effects(codes)


Drawn = tuple[str, np.ndarray]  # a term's text, and its true effect at any scale


def slope(text: str, study: Study) -> Drawn:
    x, u = study.covariate()
    return text.format(x=x), ndtri(u)


def curve(text: str, study: Study) -> Drawn:
    x, u = study.covariate()
    return text.format(x=x), study.curve(u)


def shaped(study: Study) -> Drawn:
    x, u = study.covariate()
    rising, bowl = study.choose(u, expit(20 * (u - 0.5)), u**4), np.square(u - study.rng.uniform())
    truths = {"monotone_increasing": rising, "monotone_decreasing": -rising, "convex": bowl, "concave": -bowl}
    shape = study.choose(*truths)
    return f"s({x}, shape={shape})", truths[shape]


def surface(text: str, shares_unit: bool, study: Study) -> Drawn:
    unit = study.unit() if shares_unit else None
    (x, u), (z, v) = study.covariate(unit), study.covariate(unit)
    return text.format(x=x, z=z), np.sin(study.between(2, 8) * u) * np.cos(study.between(1, 6) * v)


def by_level(text: str, most: int, study: Study) -> Drawn:
    (x, u), (g, codes) = study.covariate(), study.factor(min(most, study.rows / 12), 2)
    return text.format(x=x, g=g), study.curve(u) * (1 + 0.5 * study.effects(codes)) + 0.5 * study.effects(codes)


def grouped(text: str, study: Study) -> Drawn:
    g, codes = study.factor(min(study.rows / 3, 1000))
    effect, names = study.effects(codes), {"g": g}
    for key in "xz":
        if f"{{{key}}}" in text:
            names[key], u = study.covariate()
            effect = effect + study.choose(0, 0.5, 1) * study.effects(codes) * ndtri(u)
    if "{h}" in text:
        names["h"], inner = study.factor(4, 2)
        effect = effect + study.choose(0, 1) * study.effects(4 * codes + inner)
    return text.format(**names), effect


def series(text: str, study: Study) -> Drawn:
    t, codes = study.times()
    steps = study.rng.normal(size=codes.max() + 1)
    path = study.choose(steps.cumsum(), steps.cumsum().cumsum(), np.sin(np.arange(steps.size) * np.pi / 2) + steps / 3)
    return text.format(t=t, g=study.factor(4, 2)[0]), path[codes]


def lags(study: Study) -> Drawn:
    values, unit = study.rng.normal(size=(6, study.rows)), study.unit()
    return f"midas({', '.join(study.add('x', lag * unit) for lag in values)})", 0.6 ** np.arange(6) @ values


def areal(function: str, study: Study) -> Drawn:
    r, graph, field = study.areas()
    return f"{function}({r}, {graph})", field


def space_and_time(study: Study) -> Drawn:
    (r, graph, field), (t, codes) = study.areas(20), study.times(15)
    interaction = f"spacetime({r}, {t}, {graph}, interaction={study.choose('I', 'II', 'III', 'IV')})"
    return f"besag({r}, {graph}) + rw1({t}) + {interaction}", field * (1 + np.sin(codes / 2)) + codes / 10


def each(kind: Callable[..., Drawn], *texts: str) -> list[Callable[[Study], Drawn]]:
    return [partial(kind, text) for text in texts]


NOISE_TERMS = [*each(slope, "{x}", "{x}"), *each(curve, "s({x})", "s({x}, k=6)"), partial(grouped, "(1|{g})")]
PLANAR_FIELD = partial(surface, "matern({x}, {z})", True)
TERMS = [
    *NOISE_TERMS,
    *each(slope, "poly({x}, 2)", "linear({x}, min=0)"),
    *each(curve, "s({x})", "s({x}, bs='cr')", "s({x}, bs='cc')", "s({x}, bs='tp')", "s({x}, double_penalty=false)"),
    shaped,
    shaped,
    partial(surface, "s({x}, {z})", True),
    PLANAR_FIELD,
    partial(curve, "matern({x})"),
    *(partial(surface, text, False) for text in ("te({x}, {z})", "s({x}) + s({z}) + ti({x}, {z})", "s({x}, by={z})")),
    partial(by_level, "{x} * {g}", 5),
    partial(by_level, "s({x}, by={g})", 4),
    partial(by_level, "s({x}) + s({x}, {g}, bs='fs')", 15),
    *each(grouped, "(1|{g})", "(1|{g}/{h})", "{x} + ({x}|{g})", "{x} + ({x}||{g})", "{x} + {z} + ({x} + {z}|{g})"),
    *each(series, "rw1({t})", "rw2({t})", "ar1({t})", "ar1({t}, group={g})", "rw1({t}) + seasonal({t}, period=4)"),
    lags,
    *each(areal, "besag", "bym2", "proper_car", "sar"),
    space_and_time,
]


def predictor(study: Study, kinds: list[Callable[[Study], Drawn]], count: int, size: float) -> Drawn:
    """Some of the terms have no effect, so that their variances lie on the boundary."""
    texts, effects = zip(*(study.choose(*kinds)(study) for _ in range(count)), strict=True)
    scaled = (study.choose(0, 0.3, 1, 1) * size * (e - e.mean()) / (e.std() or 1) for e in effects)
    terms = " + ".join(texts)
    return terms, study.true_predictor(terms, sum(scaled).clip(-4, 4))


def main_predictor(study: Study, kinds: list[Callable[[Study], Drawn]]) -> Drawn:
    count = study.rng.integers(1, 3 + (study.rows > 100) + (study.rows > 500))
    return predictor(study, kinds, count, study.between(0.4, 1.2))


def spread(study: Study, keyword: str = "noise_formula") -> Any:
    """The factor by which a dispersion varies, in the third of the cases that give it a formula."""
    if study.rng.random() > 1 / 3:
        return 1.0
    study.options[keyword], log_factor = predictor(study, NOISE_TERMS, study.choose(1, 1, 2), 0.4)
    return np.exp(log_factor)


def precision(study: Study) -> Any:
    if study.rng.random() > 0.25:
        return 1.0
    study.options["weights"] = study.add("w", weights := study.rng.lognormal(0, 0.7, study.rows))
    return weights


def located(errors: np.ndarray, study: Study, eta: np.ndarray) -> np.ndarray:
    noise = errors * study.between(0.02, 3) * spread(study)
    return (eta + noise + study.choose(0, 0, 10, 1e4)) * study.unit()


def gaussian(study: Study, eta: np.ndarray) -> np.ndarray:
    errors = study.rng.normal(size=study.rows) / np.sqrt(precision(study))
    if study.rng.random() > 0.15:
        return located(errors, study, eta)
    study.options["link"] = "log"
    return (np.exp(eta) + errors * study.between(0.05, 0.5)) * study.unit()


def student(study: Study, eta: np.ndarray) -> np.ndarray:
    return located(study.rng.standard_t(study.choose(2, 4, 100), study.rows), study, eta)


def binomial(study: Study, eta: np.ndarray) -> np.ndarray:
    study.options["link"] = study.choose("logit", "logit", "probit", "cloglog")
    trials = study.rng.integers(1, study.choose(2, 2, 10, 1000), study.rows)
    study.options["trials"] = study.add("n", trials)
    return study.rng.binomial(trials, expit(eta + study.choose(0, 0, -2)))


def exposed(study: Study, eta: np.ndarray) -> np.ndarray:
    """A mean count, with an offset in some cases."""
    if study.rng.random() < 0.4:
        exposure = study.rng.normal(0, 0.7, study.rows)
        study.options["offset"], eta = study.add("o", exposure + np.log(study.unit())), eta + exposure
    return np.exp(eta) * study.choose(study.between(0.5, 20), study.between(0.5, study.largest_count))


def poisson(study: Study, eta: np.ndarray) -> np.ndarray:
    return study.rng.poisson(exposed(study, eta))


def nbinomial(study: Study, eta: np.ndarray) -> np.ndarray:
    phi = study.between(0.5, 200) * spread(study)
    return study.rng.poisson(exposed(study, eta) * study.rng.gamma(phi, 1 / phi, study.rows))


def inflated(counts: Callable[..., np.ndarray], study: Study, eta: np.ndarray) -> np.ndarray:
    odds = study.choose(0, 0.1, 0.5, 1) * spread(study, "zero_formula")
    return counts(study, eta) * (study.rng.random(study.rows) > odds / (1 + odds))


def gamma(study: Study, eta: np.ndarray) -> np.ndarray:
    phi = study.between(0.5, 200) * spread(study) * precision(study)
    return study.rng.gamma(phi, np.exp(eta) / phi) * study.unit()


def beta(study: Study, eta: np.ndarray) -> np.ndarray:
    study.options["link"] = study.choose("logit", "logit", "probit", "cloglog")
    phi = study.between(3, 500) * spread(study)
    return study.rng.beta(expit(eta) * phi, expit(-eta) * phi).clip(1e-9, 1 - 1e-9)


def tweedie(study: Study, eta: np.ndarray) -> np.ndarray:
    if study.rng.random() < 0.2:
        return poisson(study, eta)
    power, phi = study.rng.uniform(1.1, 1.9), study.between(0.1, 4) * spread(study) / precision(study)
    amounts = study.rng.poisson(np.exp(eta * (2 - power)) / (phi * (2 - power)))
    return study.rng.gamma(amounts * (2 - power) / (power - 1), phi * (power - 1) * np.exp(eta * (power - 1))) * (
        study.unit()
    )


def ordinal(study: Study, eta: np.ndarray) -> np.ndarray:
    return np.digitize(eta + study.rng.logistic(size=study.rows), np.linspace(-2, 2, study.choose(2, 3, 6)))


FAMILIES = {
    "gaussian": gaussian,
    "student-t": student,
    "binomial": binomial,
    "poisson": poisson,
    "nbinomial": nbinomial,
    "zero-inflated-poisson": partial(inflated, poisson),
    "zero-inflated-nbinomial": partial(inflated, nbinomial),
    "gamma": gamma,
    "beta": beta,
    "tweedie": tweedie,
    "ordinal": ordinal,
}


def of_family(name: str, study: Study, eta: np.ndarray) -> str:
    study.options["family"] = name
    study.columns["y"] = FAMILIES[name](study, eta)
    return "y"


def of_class(name: str, study: Study, eta: np.ndarray) -> str:
    """A class's law reads its predictor as w/2 - 0.3 where x is zero."""
    simulation, rng, unit = CLASSES[name], study.rng, study.unit()
    given = {"w": 2 * eta + 0.6, "x": 0.0, "z": rng.normal(size=study.rows), "v": rng.integers(2, size=study.rows)}
    table = simulation.with_responses(pd.DataFrame(given), rng).drop(columns=["w", "x"])
    study.columns |= {key: values * (unit if key in ("y", "entry", "exit") else 1) for key, values in table.items()}
    study.options |= simulation.options
    for keyword in {"noise_formula", "logslope_formula"} & simulation.options.keys():
        if rng.random() < 0.4:
            study.options[keyword] += " + " + study.choose(*NOISE_TERMS)(study)[0]
    return simulation.left


RESPONSES = [
    *each(of_family, *FAMILIES, *FAMILIES, "gaussian", "gaussian", "binomial", "poisson"),
    *each(of_class, *CLASSES),
]


def random_case(seed: int, responses: list[Callable[[Study, np.ndarray], str]] = RESPONSES) -> Case:
    rng = np.random.default_rng(seed)
    rows = _LONG_ROWS if rng.random() < _LONG_SHARE else int(30 * 100 ** rng.random())
    study = Study(rng, rows)
    right, eta = main_predictor(study, TERMS)
    left = study.choose(*responses)(study, eta)
    if rng.random() < 0.1:
        study.options["frequencies"] = study.add("f", rng.choice(4, rows, p=[0.05, 0.75, 0.15, 0.05]))
    return Case(pd.DataFrame(study.columns), f"{left} ~ {right}{study.further_terms}", study.options)
