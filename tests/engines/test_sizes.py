"""Default bases and meshes grow for signal, and not for noise that the family fails to allow for."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import nestla


def size(model):
    return model._fit.structure.blocks[-1].block.basis_size


def overdispersed(rng, mean):
    return rng.poisson(mean * rng.gamma(10, 0.1, mean.size))


@pytest.mark.parametrize(("rows", "level"), [(100, 100), (30, 100), (100, 1e5), (1000, 20)])
def test_extra_dispersion_does_not_make_a_smooth_interpolate(rows, level):
    rng = np.random.default_rng(0)
    x = rng.random(rows)
    y = overdispersed(rng, level * np.exp(x))
    model, grid = nestla.fit({"x": x, "y": y}, "y ~ s(x)", family="poisson"), np.linspace(x.min(), x.max(), 2000)
    assert model.summary().edf_total < 10
    assert np.log(model.predict({"x": grid})["mean"] / level) == pytest.approx(grid, abs=0.4)


def test_nor_does_it_in_proportions(rng):
    table = pd.DataFrame({"x": rng.random(150), "n": 500})
    table["y"] = rng.binomial(500, expit(rng.normal(table.x, 0.5)))
    model = nestla.fit(table, "y ~ s(x)", family="binomial", trials="n")
    assert logit(model.predict(table.assign(n=1))["mean"]).to_numpy() == pytest.approx(table.x, abs=0.35)


def test_nor_does_it_enlarge_a_product(rng):
    x, z = rng.random((2, 150))
    table = {"x": x, "z": z, "y": overdispersed(rng, 100 * np.exp(x * z))}
    assert size(nestla.fit(table, "y ~ te(x, z)", family="poisson")) == 25


def test_a_given_size_is_kept(rng):
    x = rng.random(100)
    table = {"x": x, "y": overdispersed(rng, 100 * np.exp(x))}
    assert size(nestla.fit(table, "y ~ s(x, k=20)", family="poisson")) == 20


@pytest.mark.parametrize(("cycles", "shape"), [(25, 1e9), (10, 30)])
def test_a_fine_wave_is_not_taken_for_dispersion(rng, cycles, shape):
    x = rng.random(1500)
    eta = 7 + np.sin(2 * np.pi * cycles * x)
    y = rng.poisson(np.exp(eta) * rng.gamma(shape, 1 / shape, x.size))
    fitted = np.log(nestla.fit({"x": x, "y": y}, "y ~ s(x)", family="poisson").predict({"x": x})["mean"])
    assert np.std(fitted - eta) < 0.07


def test_frequencies_give_the_size_that_repeated_rows_do(rng):
    table = pd.DataFrame({"x": rng.random(80), "copies": rng.integers(1, 4, 80)})
    table["y"] = overdispersed(rng, 50 * np.exp(np.sin(6 * table.x)))
    counted = nestla.fit(table, "y ~ s(x)", family="poisson", frequencies="copies")
    assert size(counted) == size(nestla.fit(table.loc[table.index.repeat(table.copies)], "y ~ s(x)", family="poisson"))


@pytest.mark.parametrize(
    ("terms", "waves"),
    [("te(x, z)", (2, 2)), ("te(x, z)", (4, 4)), ("te(x, z)", (6, 0)), ("s(x) + s(z) + ti(x, z)", (2, 2))],
)
def test_a_product_grows_to_follow_waves(rng, terms, waves):
    x, z = rng.random((2, 2000))
    y = rng.normal(np.sin(2 * np.pi * waves[0] * x) * np.cos(2 * np.pi * waves[1] * z), 0.3)
    model = nestla.fit({"x": x, "z": z, "y": y}, f"y ~ {terms}")
    assert model.hyperparameters["sigma"] == pytest.approx(0.3, rel=0.05)


def test_the_mesh_of_a_grouped_field_is_refined(rng):
    x, g = rng.random(3000), np.arange(3000) % 3
    y = rng.normal(np.sin(600 * x + g), 0.1)
    model = nestla.fit({"x": x, "g": g, "y": y}, "y ~ matern(x, group=g)")
    assert model.hyperparameters["sigma"] == pytest.approx(0.1, rel=0.15)
