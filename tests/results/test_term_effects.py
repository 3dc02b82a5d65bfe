import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from support import GRAPHS, given_theta, patterned, simulated

import nestla
from nestla import LGM, RW1, DataContractError, Fixed, Gaussian, NestlaError

# mgcv 1.9-4: predict(gam(..., method="REML"), d[c(4, 51, 120, 197), ], type="terms", se.fit=TRUE), with s(g, bs="re")
SIDE = "f + u + s(x, bs=cr, k=10, double_penalty=false) + s(z, bs=cr, k=6, double_penalty=false) + (1|g)"
MGCV = {
    ("y", "gaussian"): {
        "f": ([0, 0.60181, 0.60181, 0.34472], [0, 0.04896, 0.04896, 0.0488]),
        "u": ([0.42385, 0.4178, 0.46624, 0.38752], [0.05451, 0.05373, 0.05996, 0.04984]),
        "s(x)": ([0.03642, 1.00986, -0.48288, -0.35881], [0.08391, 0.04871, 0.04671, 0.08374]),
        "s(z)": ([-0.3025, -0.2415, 0.00012, 0.31611], [0.03484, 0.02889, 0.03067, 0.03094]),
        "(1|g)": ([0.35443, -0.34518, -0.05756, -0.03535], [0.11305, 0.11306, 0.11309, 0.11303]),
    },
    ("n", "poisson"): {
        "f": ([0, 0.62855, 0.62855, 0.30618], [0, 0.09814, 0.09814, 0.10417]),
        "u": ([0.42565, 0.41957, 0.46821, 0.38916], [0.10793, 0.10639, 0.11872, 0.09868]),
        "s(x)": ([0.20549, 1.14825, -0.49686, -0.49267], [0.17297, 0.0822, 0.11538, 0.22723]),
        "s(z)": ([-0.34276, -0.28699, -0.01049, 0.36384], [0.07857, 0.05488, 0.0572, 0.05569]),
        # mgcv gives the modes of the random effects, and ours are their posterior means.
    },
}
TERMS = [
    "s(x)", "s(x, by=f)", "s(x, by=z)", "s(x, by=x)", "s(x, z)", "te(x, z, w, k=3)", "s(x, h, bs=fs)", "(1|g)",
    "rw2(t)", "ar1(t, group=f)", "seasonal(t, period=4)", "bym2(g, graph=G)", "matern(x)", "rw2(t, group=h, over=ar1)",
    "rw1(t)", "spacetime(h, t, graph=H, interaction=IV)", "spacetime(h, t, graph=H, interaction=III)",
]  # fmt: skip


@pytest.mark.parametrize(("response", "family"), MGCV)
def test_effects_and_their_errors_are_those_of_mgcv(response, family):
    data = patterned()
    model = given_theta(nestla.fit(data, f"{response} ~ {SIDE}", family=family))
    for term, expected in MGCV[response, family].items():
        found = model.term_effects(term, at=data.iloc[[3, 50, 119, 196]])
        assert list(found.index) == [3, 50, 119, 196]
        assert_allclose(found[["estimate", "std_error"]].T, expected, atol=1e-4, err_msg=term)


@pytest.mark.filterwarnings("ignore::nestla.NestlaWarning")
@pytest.mark.parametrize("term", TERMS)
def test_the_grid_holds_what_a_prediction_of_the_term_alone_gives(term):
    model = nestla.fit(simulated(), f"y ~ f + {term}", graphs=GRAPHS)
    found = model.term_effects(term)
    alone = model.predict(
        found.assign(**{"z": 1.0} if "z" not in found else {}), interval=0.95, exclude=["Intercept", "f"]
    )
    assert_allclose(found.iloc[:, -5:].filter(regex="^(est|std|ci)"), alone.drop(columns="mean"), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("hyperparameters", ["optimize", "integrate"])
def test_the_terms_add_up_to_the_predictor_and_survive_saving(hyperparameters, tmp_path):
    data, terms = simulated("poisson"), ["Intercept", "f", "poly(z, 2)", "f:w", "s(log(x))", "(1|h)"]
    model = nestla.fit(data, "y ~ " + " + ".join(terms[1:]), family="poisson", hyperparameters=hyperparameters)
    assert_allclose(sum(model.term_effects(term, at=data).estimate for term in terms), model.predict(data).eta)
    loaded = nestla.load(model.save(tmp_path / "model"))
    for term in terms:
        own = model.term_effects(term)
        pd.testing.assert_frame_equal(loaded.term_effects(term, data=data), own)
        pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).term_effects(term), own)
    curve = loaded.term_effects("s(log(x))")
    assert_allclose(curve["log(x)"].iloc[[0, -1]], np.log([data.x.min(), data.x.max()]))
    assert_allclose(curve.estimate, model.term_effects("s(log(x))", at={"x": np.exp(curve["log(x)"])}).estimate)


def test_parametric_terms_show_their_coefficients():
    data = simulated().assign(year=lambda d: 2000 + d.t, twice=lambda d: 2.0 * d.t, estimate=lambda d: d.x)
    model = nestla.fit(data, "y ~ C(f, ref='b') + year + twice + s(estimate)")
    table = model.summary().coefficients_frame().set_index("name")
    assert_allclose(model.term_effects("C(f, ref='b')").estimate, [table.estimate.iloc[1], 0, table.estimate.iloc[2]])
    line = model.term_effects("year")
    away = line.year - np.sort(data.year)[150]
    assert_allclose(line.estimate, away * table.estimate["year"])
    assert_allclose(line.std_error, abs(away) * table.std_error["year"], atol=1e-12)
    assert model.term_effects("twice").estimate.isna().all()
    assert list(model.term_effects("s(estimate)"))[:2] == ["estimate_", "estimate"]


def test_random_slopes_have_a_row_for_each_level_and_effect():
    model = nestla.fit(simulated(), "y ~ z + (1 + z|h)")
    found = model.term_effects("(1 + z|h)").pivot(index="h", columns="effect", values="estimate")
    assert_allclose(found, model.random_effects("h"))


@pytest.mark.parametrize(
    "times",
    [
        np.arange(40) * 5 + 1900,
        np.arange(40) / 4,
        pd.date_range("2020-01-31", periods=40, freq="ME"),
        pd.date_range("2020-01-01", periods=40, freq="W").astype(str),
        pd.date_range("2021-02-19", periods=40, tz="Europe/Paris"),
        pd.to_timedelta(np.arange(40), "h"),
    ],
    ids=["years", "quarters", "month ends", "text", "zoned", "hours"],
)
def test_a_series_is_forecast_along_its_own_calendar(times, rng):
    data = pd.DataFrame({"t": times, "y": rng.normal(size=40).cumsum() + rng.normal(size=40)})
    model = nestla.fit(data[:35], "y ~ rw1(t)")
    found = model.term_effects("rw1(t)", horizon=5)
    assert list(found.t.astype(str)) == list(data.t.astype(str))
    assert list(found.forecast) == [False] * 35 + [True] * 5
    assert_allclose(found.std_error, model.predict(data, interval=0.9, exclude="Intercept").effective_se)


def test_rows_without_a_response_are_the_forecast_of_a_declarative_fit(wave):
    data = wave.assign(t=np.arange(60), y=wave.y.where(wave.index < 50))
    result = LGM("y", Gaussian(0.5), Fixed("1") + RW1("trend", "t", 10.0)).fit(data)
    found = result.term_effects("trend", horizon=0)
    assert found.forecast.sum() == 10
    assert_allclose(found.std_error, result.latent_marginals("trend").std)


def test_a_simultaneous_band_holds_whole_draws_as_often_as_it_says():
    data = simulated()
    model = given_theta(nestla.fit(data, "y ~ 0 + s(x, by=z)"))
    at = pd.DataFrame({"x": np.linspace(0, 1, 100), "z": 1.0})
    curves = model.sample(data, method="laplace", samples=4000, seed=5).predict_draws(at).eta
    shares = []
    for simultaneous in (True, False):
        band = model.term_effects("s(x, by=z)", at=at, level=0.9, simultaneous=simultaneous)
        shares.append(((curves > band.ci_lower.to_numpy()) & (curves < band.ci_upper.to_numpy())).all(axis=1).mean())
    assert shares[0] == pytest.approx(0.9, abs=0.02)
    assert shares[1] < 0.7


def test_new_levels_share_only_their_sd_under_a_simultaneous_band():
    model, at = nestla.fit(simulated(), "y ~ (1|h)"), {"h": [*range(100, 120), None]}
    band = given_theta(model).term_effects("(1|h)", at=at, simultaneous=True)
    assert_allclose((band.ci_upper / band.std_error)[:20], 3.016, atol=0.06)  # Šidák's, for 20
    pointwise, band = (model.term_effects("(1|h)", at=at, simultaneous=each) for each in (False, True))
    df = optimize.brentq(lambda df: stats.t.ppf(0.975, df) - pointwise.ci_upper[0] / pointwise.std_error[0], 1, 7)
    sds = np.sqrt(stats.chi2.ppf((np.arange(2000) + 0.5) / 2000, df) / df)
    held = (2 * stats.norm.cdf(band.ci_upper[0] / band.std_error[0] * sds) - 1) ** 20
    assert held.mean() == pytest.approx(0.95, abs=0.008)
    assert band.iloc[20].isna().all()


def test_what_cannot_be_shown_is_named(tmp_path):
    model = nestla.fit(simulated(), "y ~ matern(x) + (1|f/h)")
    for arguments, message in [
        ({"term": "matern(z)"}, "Did you mean 'matern\\(x\\)'"),
        ({"term": "(1|f/h)"}, "several terms"),
        ({"term": "(1|f)", "level": 95}, "level"),
        ({"term": "(1|f)", "horizon": -1}, "horizon"),
        ({"term": "(1|f)", "horizon": 10**12}, "forecast of 1,000,000,000,000 steps"),
        ({"term": "(1|f)", "at": {"x": [1]}}, "no column 'f'"),
    ]:
        with pytest.raises(NestlaError, match=message):
            model.term_effects(**arguments)
    with pytest.raises(DataContractError, match="data="):
        nestla.load(model.save(tmp_path / "model")).term_effects("matern(x)")
