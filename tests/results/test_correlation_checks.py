"""The checks for serial and spatial correlation."""

from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.stats import norm
from support import GRAPHS

import nestla
from nestla.errors import DataContractError
from nestla.results.checking import check, correlation


def panel(rng, rho, groups=40, length=8):
    g, t = np.divmod(np.arange(groups * length), length)
    noise = lfilter([1], [1, -rho], rng.normal(size=(groups, length + 20)))[:, 20:].ravel()
    return pd.DataFrame({"g": g, "t": t, "x": rng.normal(size=g.size), "y": noise + rng.normal(size=groups)[g] + t})


def flagged(found):
    return [name for name, record in found.tests.items() if record["advice"] and "correlation" in name]


def test_the_serial_test_has_the_moments_of_every_shuffle(rng, monkeypatch):
    monkeypatch.setattr(correlation, "_FEWEST_PAIRS", 0)
    groups = [own - own.mean() for own in (rng.exponential(size=size) for size in (5, 3, 2, 1))]
    each = [[np.dot(order[1:], order[:-1]) for order in permutations(own)] for own in groups]
    totals = np.sum(list(product(*each)), axis=1)
    test = correlation.serial_test(np.concatenate(groups), np.repeat(range(4), [5, 3, 2, 1]))
    assert_allclose(test.p_value, norm.sf(totals[0], totals.mean(), totals.std()))


@pytest.mark.parametrize(
    ("shape", "terms", "is_shuffled", "name"),
    [
        ((40, 8), "x + t + (1|g)", True, "along t within g"),
        ((40, 8), "t + absorb(g)", False, "along t within g"),
        ((1, 200), "x + t", True, "along t"),
    ],
)
def test_serial_correlation_is_found_only_where_there_is_some(rng, shape, terms, is_shuffled, name):
    for rho in (0, 0.6):
        rows = panel(rng, rho, *shape)
        found = nestla.fit(rows.sample(frac=1, random_state=0) if is_shuffled else rows, f"y ~ {terms}").check()
        assert flagged(found) == [f"Serial correlation {name}"] * bool(rho)
    assert "ar1(t" in str(found)


def test_a_time_that_the_model_lacks_and_a_table_that_is_sampled(rng, monkeypatch):
    rows = panel(rng, 0.6).assign(y=lambda d: d["y"] - d["t"])
    assert flagged(nestla.fit(rows, "y ~ x + (1|g)").check()) == ["Serial correlation along the rows within g"]
    assert not flagged(nestla.fit(rows.sort_values("y"), "y ~ x").check())
    model = nestla.fit(rows := rows.sample(frac=1, random_state=0), "y ~ x + (1|g)")
    monkeypatch.setattr(check, "MOST_ROWS", 250)
    assert flagged(model.check(data=rows, time="t")) == ["Serial correlation along t within g"]
    with pytest.raises(DataContractError, match="data="):
        model.check(time="t")


def test_spatial_correlation_is_found_until_it_is_modelled(rng):
    rows = pd.DataFrame({"lon": rng.random(300), "lat": rng.random(300)})
    rows["z"] = np.sin(9 * rows["lon"]) * np.cos(7 * rows["lat"]) + rng.normal(0, 0.5, 300)
    found = nestla.fit(rows, "z ~ lon + lat").check()
    assert "Spatial correlation over lon, lat" in flagged(found) and "matern(lon, lat)" in str(found)
    assert (
        nestla.fit(rows, "z ~ s(lon, lat, k=50)").check().tests["Spatial correlation over lon, lat"]["p_value"] > 0.05
    )


def test_a_map_that_changes_with_time_is_found_on_its_graph(rng):
    t, g = np.divmod(np.arange(480), 80)
    for size in (0, 1):
        y = size * np.sin(g // 10 / 2 + 2 * t) + rng.normal(size=480)
        model = nestla.fit({"g": g, "t": t, "y": y}, "y ~ besag(g, graph=G) + rw1(t)", graphs=GRAPHS)
        assert ("Spatial correlation over g" in flagged(model.check())) == bool(size)


def test_a_small_p_value_is_never_called_nothing():
    records = {"tests": {"Trend": {"name": "Trend", "p_value": 0.005}}, "over_time": {}, "terms": {}, "advice": []}
    text = str(check.Check(records, [], [], "", None))
    assert "nothing wrong" not in text and "'Trend'" in text
