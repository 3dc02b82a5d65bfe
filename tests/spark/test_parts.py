"""Every family and term learns from rows in parts what it learns from them whole.

The parts are held in this process, so that many models can be tried. The other modules here use Spark itself.
"""

from contextlib import nullcontext
from functools import reduce
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from spark_cases import RING, assert_same, survey

import nestla
from nestla.data.source import Spread
from nestla.data.spark.parts import combined
from nestla.data.spark.table import SparkTable
from nestla.data.table import Table, sorted_distinct
from nestla.errors import NestlaError


class HeldParts:
    def __init__(self, data, names, optional):
        whole, edges = pyarrow.table(data), [0, 1, 700, 1900, len(data)]
        self.tables = [
            Table(Table.read(whole[start:stop], names, optional).columns, np.arange(start, stop))
            for start, stop in pairwise(edges)
        ]

    def __len__(self):
        return sum(map(len, self.tables))

    def gather(self, values, combine):
        outcome = reduce(lambda *two: combined(combine, *two), values(self.tables))
        if isinstance(outcome, NestlaError):
            raise outcome
        return outcome


class HeldTable(SparkTable):
    def distinct(self, points):
        return self.gather(lambda part: sorted_distinct(points(part)), lambda *two: sorted_distinct(np.concat(two)))


def fit_in_parts(data, formula, **options):
    def opened(data, names, optional, most):
        return nullcontext(HeldTable(HeldParts(data, names, optional), most))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nestla.frontend.fit.opened", opened)
        return nestla.fit(data, formula, max_driver_rows=500, **options)


WALK = np.diff(np.eye(30), 2, axis=0)
CUSTOM = nestla.CustomTerm("own", "week", np.eye(30), WALK.T @ WALK)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("level ~ kind * scale(x) + poly(u, 2) + C(week) + day", {"weights": "u", "frequencies": "copies"}),
        ("level ~ s(x, by=kind) + s(z, bs=cr) + s(u, bs=tp) + s(week, bs=cc, period=12)", {}),
        ("level ~ te(x, u) + s(week, kind, bs=fs, k=5)", {}),
        ("level ~ s(x, u, bs=tp, k=12) + (1 + x|site) + (1|kind:item)", {}),
        ("level ~ x", {"terms": CUSTOM}),
        ("level ~ matern(x, u, mesh=0.3)", {}),
        ("level ~ matern(x)", {}),
        ("level ~ s(x)", {"noise_formula": "u"}),
        ("level ~ x + kind", {"family": "student-t"}),
        ("hit ~ rw2(day, group=kind) + besag(area, graph=ring)", {"graphs": {"ring": RING}}),
        ("count ~ x + ar1(week) + offset(log(u + 1))", {"family": "nbinomial"}),
        ("count ~ s(x)", {"family": "zero-inflated-poisson", "zero_formula": "u"}),
        ("cbind(count, copies) ~ x + seasonal(week, period=4)", {}),
        ("time ~ x + (1|item)", {"family": "gamma"}),
        ("count ~ x", {"family": "tweedie"}),
        ("u ~ x", {"family": "beta"}),
        ("grade ~ s(x) + kind", {"family": "ordinal"}),
        ("hit ~ s(z, shape=monotone_increasing)", {}),
        ("hit ~ linear(u, min=0)", {}),
        ("hit ~ s(x)", {"noise_formula": "kind"}),
        ("hit ~ x", {"family": "bernoulli-marginal-slope", "z_column": "score"}),
        ("level ~ x", {"transformation_normal": True}),
        ("Surv(time * u / 2, time, died) ~ x + timewiggle(by=kind)", {}),
        ("Surv(ceil(4 * time), died) ~ x", {}),
        ("Surv(time, died) ~ x", {"survival_likelihood": "location-scale", "noise_formula": "u"}),
        ("Surv(time, died) ~ x", {"survival_likelihood": "marginal-slope", "z_column": "score"}),
        ("Surv(time, died) ~ x", {"survival_likelihood": "latent", "frailty_sd": 0.5}),
        ("Surv(time, died) ~ x", {"survival_likelihood": "latent-binary", "frailty_sd": 0.5}),
    ],
)
def test_a_fit_to_parts_is_the_fit_to_the_whole(formula, options):
    data = survey()
    assert_same(fit_in_parts(data, formula, **options), nestla.fit(data, formula, **options), data)


@pytest.mark.parametrize(
    ("formula", "options"),
    [("level ~ s(x)", {"noise_formula": "u"}), ("u ~ x", {"family": "beta"}), ("hit ~ x + (1|site) + (1|item)", {})],
)
def test_a_long_table_whose_search_ends_sooner_is_fitted_alike(formula, options):
    data = survey(60_000)
    assert_same(fit_in_parts(data, formula, **options), nestla.fit(data, formula, **options), data[::100])


def test_a_gaussian_model_integrates_to_the_same_posterior():
    options = {"family": "gaussian", "hyperparameters": "integrate"}
    ours, theirs = (fit(survey(), "level ~ s(x) + (1|site)", **options) for fit in (fit_in_parts, nestla.fit))
    assert ours.hyperparameters == pytest.approx(theirs.hyperparameters, rel=1e-6)
    assert ours.log_marginal_likelihood == pytest.approx(theirs.log_marginal_likelihood, abs=1e-6)


def test_a_basis_grows_alike():
    data = survey().assign(level=lambda d: d.level + 3 * np.sin(90 * d.x))
    model = fit_in_parts(data, "level ~ s(x)")
    assert model.summary().smooth_terms[0]["k"] > 20
    assert_same(model, nestla.fit(data, "level ~ s(x)"), data)


def test_a_thin_plate_chooses_alike_among_many_points():
    data = survey(12_000)
    assert_same(fit_in_parts(data, "level ~ s(x, u, bs=tp)"), nestla.fit(data, "level ~ s(x, u, bs=tp)"), data)


def message(fit, kind, *arguments, **options):
    with pytest.warns(kind) if kind is nestla.NestlaWarning else pytest.raises(kind) as caught:
        fit(*arguments, **options)
    return str(caught[0].message if kind is nestla.NestlaWarning else caught.value)


@pytest.mark.parametrize(
    ("change", "formula", "kind", "words"),
    [
        ({"hit": lambda d: d.hit & (d.kind != "a")}, "hit ~ x + kind", nestla.NestlaWarning, "level 'a' of 'kind'"),
        (
            {"site": lambda d: d.site.mask(d.index.isin(range(700, 1900)))},
            "level ~ (1|site)",
            nestla.NestlaWarning,
            "1,200 rows",
        ),
        (
            {"x": lambda d: d.x.mask(d.index % 900 == 800, np.inf)},
            "level ~ x",
            nestla.DataContractError,
            "3 other values",
        ),
        (
            {"x": lambda d: d.item.astype(str).mask(d.index % 900 == 800, "n/a")},
            "level ~ x",
            nestla.DataContractError,
            "row 800",
        ),
        (
            {"area": lambda d: d.area.mask(d.index > 2000, 95)},
            "level ~ besag(area, graph=ring)",
            nestla.CompilationError,
            "row 2001",
        ),
    ],
)
def test_messages_are_the_same(change, formula, kind, words):
    data = survey().assign(**change)
    options = {"graphs": {"ring": RING}} if "ring" in formula else {}
    ours, theirs = (message(fit, kind, data, formula, **options) for fit in (fit_in_parts, nestla.fit))
    assert ours == theirs
    assert words in ours


@given(st.lists(st.lists(st.integers(-99, 99), min_size=1), min_size=2), st.sampled_from([0, 1e9]))
def test_spreads_merge(parts, origin):
    whole = reduce(Spread.merged, (Spread.of(origin + np.array(part, float), 1.0) for part in parts))
    values = np.concatenate(parts)
    np.testing.assert_allclose([whole.mean - origin, whole.variance], [values.mean(), values.var(ddof=1)], 1e-6, 1e-5)


def test_a_scale_beside_small_groups_is_found_in_turns(rng):
    g, v = np.arange(2400) // 3, rng.integers(2, size=2400)
    data = pd.DataFrame({"g": g, "v": v, "y": rng.normal(size=800)[g] + rng.normal(0, 0.3 + 0.4 * v)})
    whole, parted = (fit(data, "y ~ (1|g)", noise_formula="v") for fit in (nestla.fit, fit_in_parts))
    np.testing.assert_allclose(parted.predict(data[:9]), whole.predict(data[:9]), rtol=1e-4)
