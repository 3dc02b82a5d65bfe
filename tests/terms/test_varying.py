"""Effects that are the coefficient of a covariate."""

import numpy as np
import pandas as pd
import pytest
from dense import ar1_covariance, assert_has_prior, besag_covariance, lattice, walk_covariance
from numpy.testing import assert_allclose
from support import GRAPHS, simulated

import nestla
from nestla import AR1, BYM2, RW1, Besag, CompilationError, NestlaWarning, SpaceTime

MAP = lattice(2, 3)
PRIORS = [
    (RW1("e", "i", 2.0, by="z"), walk_covariance(6, 1) / 2),
    (AR1("e", "i", 2.0, 0.7, by="z"), ar1_covariance(6, 0.7) / 2),
    (Besag("e", "i", MAP, 2.0, by="z"), besag_covariance(MAP) / 2),
    (BYM2("e", "i", MAP, 2.0, 0.3, by="z"), (0.7 * np.eye(6) + 0.3 * besag_covariance(MAP)) / 2),
    (AR1("e", "b", 2.0, 0.7, "a", by="z"), np.kron(np.eye(2), ar1_covariance(3, 0.7)) / 2),
    (SpaceTime("e", "a", "b", None, "II", 1, 2.0, False, by="z"), np.kron(np.eye(2), walk_covariance(3, 1)) / 2),
]


@pytest.mark.parametrize(("effect", "covariance"), PRIORS)
def test_the_coefficient_has_the_prior_of_its_effect(rng, effect, covariance):
    i, z = np.tile(np.arange(6), 3), rng.normal(3, 5, 18)
    with pytest.warns(NestlaWarning, match="add it as a fixed effect"):
        assert_has_prior(effect, {"i": i, "a": i // 3, "b": i % 3, "z": z}, covariance, np.eye(6)[i] * z[:, None])


def test_a_slope_is_mapped():
    # The error is 0.14 by dense REML, 0.23 with unrelated slopes and 0.45 with one.
    rng = np.random.default_rng(115)
    i, j = np.divmod(np.arange(100), 10)
    level, slope = np.cos(j / 3), 1 + np.sin(i / 2) * np.cos(j / 4)
    area, z = np.repeat(range(100), 6), rng.normal(size=600)
    data = pd.DataFrame({"area": area, "z": z, "y": level[area] + slope[area] * z + rng.normal(0, 0.7, 600)})
    model = nestla.fit(data, "y ~ besag(area, graph=m) + besag(area, graph=m, by=z)", graphs={"m": lattice(10, 10)})
    one, zero = (model.predict({"area": range(100), "z": np.full(100, z)})["mean"] for z in [1.0, 0.0])
    assert np.sqrt(np.mean((one - zero - slope) ** 2)) < 0.18
    deviations = model.term_effects("besag(area):z").estimate
    assert_allclose(deviations + model.latent_marginals("fixed").mean[1], one - zero)
    assert_allclose(model.random_effects("besag(area):z").z, deviations, atol=1e-12)


@pytest.mark.parametrize(
    "term", ["rw2(t", "seasonal(t, period=4", "sar(g, graph=G", "proper_car(g, graph=G", "matern(x", "ar1(t, group=f"]
)
def test_the_units_of_the_covariate_change_only_those_of_the_coefficient(term):
    data = simulated()
    data["y"] += data.w * (np.sin(data.t) + np.sin(6 * data.x))
    tables = data, data.assign(w=data.w * 1e-6)
    models = [nestla.fit(table, f"y ~ {term}, by=w)", graphs=GRAPHS) for table in tables]
    first, second = (
        model.predict(table.assign(t=table.t + 3), interval=0.9) for model, table in zip(models, tables, strict=True)
    )
    assert_allclose(first, second, atol=1e-4)
    assert_allclose(models[1].latent_marginals().std[2:], 1e6 * models[0].latent_marginals().std[2:], rtol=1e-2)


def test_a_factor_is_refused_and_a_flag_is_not():
    data = simulated()
    with pytest.raises(CompilationError, match="write group=f"):
        nestla.fit(data, "y ~ rw1(t, by=f)")
    flag, number = (nestla.fit(data.assign(w=w), "y ~ rw1(t, by=w)") for w in (data.w > 1, (data.w > 1) * 1.0))
    assert_allclose(flag.residuals("response"), number.residuals("response"), atol=1e-5)
