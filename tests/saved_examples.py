"""Small models, of every family and term. `storage/format-1` has them as the release saved them."""

import warnings

import numpy as np
import pandas as pd

import nestla
from nestla import AR1, IID, LGM, RW1, Fixed, Hyperparameter

ROWS = np.arange(90)
TABLE = pd.DataFrame(
    {
        "x": ROWS * 0.618034 % 1,
        "z": ROWS * 0.754878 % 1,
        "f": np.array(["a", "b", "c"])[ROWS % 3],
        "band": pd.cut(ROWS % 7, [-1, 2, 6]),
        "g": ROWS % 10,
        "area": ROWS % 10,
        "id": ROWS % 70,
        "month": pd.date_range("2020-01-31", periods=15, freq="ME", tz="Europe/Paris")[ROWS // 6],
        "n": 8 + ROWS % 5,
        "y": np.rint(4 + 2 * np.sin(6 * (ROWS * 0.618034 % 1)) + 1.9 * np.sin(ROWS**2)),
    }
)
TABLE = TABLE.assign(score=2**0.5 * np.cos(ROWS), zeros=TABLE.y * (ROWS % 4 > 0))
NEW = TABLE[:6].assign(
    g=[0, 1, 2, 3, 50, 50], month=pd.date_range("2021-01-31", periods=6, freq="ME", tz="Europe/Paris")
)


def fits():
    smooth = "cbind(y, n - y) ~ scale(z) + poly(x, 2) + band + te(x, z, k=3) + s(x, by=f, k=4, bs=cc)"
    smooth += " + (1 + z|g) + rw2(month)"
    varying = {"noise_formula": "z", "priors": {"cor(1,z|g)": 0.3}}
    series = AR1("cycle", "month", Hyperparameter("tau", 1.0, nestla.PCPrecision(1, 0.01))) + RW1("walk", "g")
    saved = {
        "model": nestla.fit(TABLE, smooth),
        "location_scale": nestla.fit(TABLE, "y ~ x + I(2 * x) + (1 + z|g) + (1|f:band)", **varying),
        "result": LGM("y", nestla.NegativeBinomial(20.0), Fixed("x", 0.1) + IID("unit", "id", 9.0) + series).fit(TABLE),
    }
    ring = {area: [(area + 1) % 10, (area - 1) % 10] for area in range(10)}
    further = (
        "I(y * x) ~ bym2(area, graph=ring) + seasonal(month, period=3) + s(x, z, k=8) + s(x, f, bs=fs, k=4) + matern(z)"
    )
    saved["integrated"] = nestla.fit(TABLE, "y ~ x + (1|g)", family="poisson", hyperparameters="integrate")
    saved["ordinal"] = nestla.fit(TABLE, "y ~ s(x, bs=cr, k=5) + z", family="ordinal")
    saved["bands"] = nestla.fit(TABLE, "band ~ x", family="ordinal")
    saved["spatial"] = nestla.fit(TABLE, further, family="tweedie", graphs={"ring": ring})
    surv = "Surv(x * z, x + 0.1, y > 3) ~ g"
    saved["baseline"] = nestla.fit(
        TABLE, f"{surv} + timewiggle(by=f)", survival_likelihood="location-scale", noise_formula="n"
    )
    saved["weibull"] = nestla.fit(TABLE, f"{surv} + s(n, shape=convex)", survival_likelihood="weibull")
    saved["latent"] = nestla.fit(TABLE, surv, survival_likelihood="latent")
    saved["flexible"] = nestla.fit(TABLE, "y ~ linear(x, max=0) + z + linkwiggle(internal_knots=2)")
    saved |= _of_other_families() | _of_other_effects(ring)
    saved["joint"] = saved["integrated"].sample(TABLE, samples=20, warmup=50, chains=1, method="laplace")
    return saved | {"posterior": saved["result"].sample(TABLE, samples=20, warmup=50, chains=1, method="laplace")}


def _of_other_families():
    own = nestla.CustomFamily("Own", lambda y, eta: -np.square(y - eta))
    calls = {
        "beta": ("I((y + 1) / 12) ~ x", {"family": "beta"}),
        "gamma": ("I(y + 1) ~ x", {"family": "gamma"}),
        "student": ("I(y + z) ~ x", {"family": "student-t"}),
        "inflated": ("zeros ~ x", {"family": "zero-inflated-poisson"}),
        "inflated_dispersed": ("zeros ~ x", {"family": "zero-inflated-nbinomial"}),
        "own_family": ("y ~ x", {"family": own, "priors": {"x": nestla.GaussianPrior(1, 2)}}),
        "binomial_scale": ("cbind(y, n - y) ~ x", {"noise_formula": "I(z + 0.1)"}),
        "binary_slope": ("y > 3 ~ x", {"family": "bernoulli-marginal-slope", "z_column": "score"}),
        "normalised": ("I(y + z) ~ x", {"transformation_normal": True}),
        "royston_parmar": ("Surv(x + 0.1, y > 3) ~ z", {}),
        "exponential": ("Surv(x + 0.1, y > 3) ~ z", {"survival_likelihood": "exponential"}),
        "latent_binary": ("Surv(x + 0.1, y > 3) ~ z", {"survival_likelihood": "latent-binary", "frailty_sd": 0.5}),
        "survival_slope": ("Surv(x + 0.1, y > 3) ~ z", {"survival_likelihood": "marginal-slope", "z_column": "score"}),
    }
    return {name: nestla.fit(TABLE, formula, **options) for name, (formula, options) in calls.items()}


def _of_other_effects(ring):
    class OwnPrior:
        def __repr__(self):
            return "OwnPrior()"

        def logpdf(self, value):
            return -value

    mixing = Hyperparameter("phi", 0.5, nestla.PCBYM2Phi(), "logit")
    areal = Fixed("1") + nestla.Besag("besag", "area", ring) + nestla.BYM2("bym2", "area", ring, phi=mixing)
    areal += nestla.ProperCAR("car", "area", ring, 0.5) + nestla.SAR("sar", "area", ring, 0.3)
    areal += nestla.SpaceTime("both", "area", "g", ring) + RW1("walk", "g") + nestla.MIDAS("lags", ["x", "z", "n"])
    areal += AR1("copies", "month", group="f") + nestla.CustomTerm("own", "area", np.eye(10))
    areal += RW1("walks", "n", group="id")
    noise = nestla.Gaussian(Hyperparameter("sigma", 1.0, OwnPrior()))
    with warnings.catch_warnings(action="ignore", category=nestla.NestlaWarning):
        separated = nestla.fit(TABLE, "I((y > 3) & (f != 'a')) ~ f + x")
    return {
        "areal": LGM("y", noise, areal, constraints=[({"car:0": 1, "car:1": -1}, 0.2)]).fit(TABLE),
        "varying": nestla.fit(TABLE, "scale(y) ~ s(x, by=z, bs=tp, k=5) + offset(center(z))"),
        "separated": separated,
    }


def answers(fitted):
    """Numbers that depend on all that is saved."""
    if isinstance(fitted, nestla.PosteriorSamples):
        return [*fitted.predict(TABLE[:6])["mean_upper"], *fitted.mean]
    predicted = (
        fitted.predict(NEW, interval=0.9) if isinstance(fitted, nestla.Model) else fitted.predict(NEW).to_frame()
    )
    if isinstance(predicted, nestla.SurvivalPrediction):
        predicted = predicted.to_frame([0.5])
    summary = fitted.summary()
    numbers = [summary.deviance, summary.reml_score, summary.edf_total, *summary.hyperparameters.values()]
    return [*predicted.to_numpy().ravel(), *numbers, *fitted.latent_marginals().std[:9]]
