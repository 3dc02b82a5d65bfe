"""The translations of docs/coming-from.md, against R's answers from `coming_from.R` and `brms.R`.

README.md here says where the other translations are tested.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import given_theta

import nestla
from nestla import LKJ, GaussianPrior, HalfNormal, StudentTPrior, Submodel

R, BRMS = (json.loads(Path(__file__).with_name(name).read_text()) for name in ("coming_from.json", "brms.json"))
TABLE = pd.DataFrame(R["table"])
NEW = TABLE.iloc[R["rows"]]
FREE = "double_penalty=false"
MGCV_DEFAULT = f"s(x, bs=tp, k=10, {FREE})"
RING = {area: [(area - 1) % 20, (area + 1) % 20] for area in range(20)}


def require_table(table, answer, rtol=1e-4):
    assert_allclose(table["estimate"], answer["estimate"], rtol=rtol)
    assert_allclose(table["std_error"], answer["se"], rtol=rtol)


@pytest.mark.parametrize(
    ("name", "formula", "options", "tolerance"),
    [
        ("mrf", "mapped ~ x + besag(g, graph=ring)", {"graphs": {"ring": RING}}, 1e-3),
        ("bam", f"serial ~ {MGCV_DEFAULT}", {"correlation": "ar1(t|g)", "priors": {"rho(residual)": 0.6}}, 3e-3),
        ("nb", f"count ~ {MGCV_DEFAULT}", {"family": "nbinomial"}, 0.02),
        ("tw", f"amount ~ {MGCV_DEFAULT}", {"family": "tweedie"}, 0.02),
        ("betar", f"share ~ {MGCV_DEFAULT}", {"family": "beta"}, 0.02),
        ("select", "y ~ s(x) + s(z) + s(rate)", {}, 0.02),
        ("fs", "grouped ~ x + s(z, g, bs=fs, k=5)", {}, 0.02),
        # The bases of these are not quite mgcv's.
        ("ti", f"y ~ s(x, bs=cr, k=10, {FREE}) + s(z, bs=cr, k=10, {FREE}) + ti(x, z, k=5, {FREE})", {}, 0.05),
        ("cc", "mapped ~ s(g, bs=cc, k=10)", {}, 0.1),
        ("te", f"y ~ te(x, z, k=6, {FREE})", {}, 0.25),
    ],
    ids=lambda value: value if isinstance(value, str) and value in R else "",
)
def test_smooths_and_families_are_those_of_mgcv(name, formula, options, tolerance):
    answer, model = R[name], nestla.fit(TABLE, formula, **options)
    found = given_theta(model).predict(NEW, interval=0.95)  # as mgcv's errors are
    assert_allclose((found["eta"] - answer["eta"]) / answer["se"], 0, atol=tolerance)
    assert_allclose(found["effective_se"], answer["se"], rtol=tolerance)
    assert_allclose(model.summary().edf_total, answer["edf"], rtol=tolerance)
    for parameter in answer.keys() & {"phi", "power"}:
        assert_allclose(model.hyperparameters[parameter], answer[parameter], rtol=1e-4)


def test_shash_is_that_of_mgcv_and_gamlss():
    model = nestla.fit(TABLE, "skewed ~ x", family="shash", formulas={"skew": "z"})
    assert_allclose(model.quantiles(NEW, [0.1, 0.5, 0.9]), R["shash"]["quantiles"], atol=0.025)
    assert_allclose(model.coefficients()["estimate"], R["gamlss"]["mu"] + R["gamlss"]["nu"], atol=0.005)
    found = model.predict(NEW, interval=0.95)
    assert_allclose(found["eta"], R["shash"]["eta"], atol=0.005)
    assert_allclose(found["effective_se"], R["shash"]["se"], rtol=0.01)


@pytest.mark.parametrize(("family", "response"), [("nbinomial1", "count"), ("beta", "share"), ("gev", "skewed")])
def test_errors_beside_a_dispersion_that_is_not_orthogonal_are_those_of_maximum_likelihood(family, response):
    model, likeliest = (
        nestla.fit(TABLE, f"{response} ~ x", family=family, noise_formula="x", method=each) for each in ("reml", "ml")
    )
    assert_allclose(model.coefficients()["std_error"], likeliest.coefficients()["std_error"], rtol=0.02)


def test_a_multinomial_with_smooths_is_that_of_mgcv():
    model = nestla.fit(TABLE, f"choice ~ {MGCV_DEFAULT}", family="multinomial")
    assert_allclose(model.predict(NEW)[["p_0", "p_1", "p_2"]], R["multinom"]["p"], atol=2e-4)


def test_a_cox_model_with_a_smooth_is_that_of_mgcv():
    answer = R["cox.ph"]
    model = given_theta(nestla.fit(TABLE, f"Surv(time, dead) ~ z + {MGCV_DEFAULT}", survival_likelihood="cox"))
    require_table(model.coefficients(), answer, 1e-3)
    require_table(model.term_effects("s(x)", at=NEW), {"estimate": answer["curve"], "se": answer["curve_se"]}, 2e-3)


def test_vcov_population_predictions_and_refits_are_those_of_lme4():
    side = "~ x + z + (1 + z|g)"
    model = nestla.fit(TABLE, f"grouped {side}")
    assert_allclose(model.covariance(), R["lmer"]["vcov"], rtol=1e-3)
    assert_allclose(model.predict(NEW, exclude="(1 + z|g)")["mean"], R["lmer"]["population"], rtol=1e-4)
    assert_allclose(nestla.fit_many(TABLE, side, ["mapped"])["estimate"][:3], R["lmer"]["refit"], rtol=1e-3)


def test_a_bootstrap_has_the_distribution_of_bootmer():
    model, (mean, sd) = nestla.fit(TABLE, "grouped ~ x + (1|g)"), np.array([R["bootMer"]["mean"], R["bootMer"]["sd"]])
    found = model.bootstrap(lambda refit: [*refit.coefficients()["estimate"], refit.hyperparameters["sigma"]], 200, 1)
    # Each bound is three Monte Carlo standard errors, of 200 resamples here and 1,000 in R.
    assert_allclose((found.mean(axis=0) - mean) / sd, 0, atol=0.23)
    assert_allclose(found.std(axis=0), sd, rtol=0.16)


@pytest.mark.parametrize(
    ("name", "formula"), [("glmer", "cbind(k, 5 - k) ~ x + (1|g)"), ("nAGQ", "yes ~ x + (1|trio)")]
)
def test_maximum_likelihood_is_that_of_glmer(name, formula):
    model = nestla.fit(TABLE.assign(trio=TABLE.index // 3), formula, method="ml")
    require_table(model.coefficients(), R[name], 5e-3)
    assert_allclose(list(model.hyperparameters.values()), R[name]["sd"], rtol=5e-3)


def test_a_noise_formula_is_nlmes_varident():
    model = nestla.fit(TABLE, "grouped ~ x", correlation="cs(t|g)", noise_formula="f")
    require_table(model.coefficients()[:2], R["varIdent"], 5e-3)
    assert_allclose(model.predict(NEW)["sigma"], R["varIdent"]["sigma"], rtol=1e-3)


def test_a_lognormal_is_a_linear_model_of_the_log_and_not_glmmtmbs():
    model = nestla.fit(TABLE, "positive ~ x + z", family="lognormal")
    require_table(model.coefficients(), R["log_lm"])
    assert_allclose(model.hyperparameters["sigma"], R["log_lm"]["sigma"], rtol=1e-4)
    assert not np.allclose(model.predict(NEW)["mean"], R["lognormal"]["mean"], rtol=0.1)


def test_absorbed_factors_are_those_of_fixest():
    formula = "grouped ~ x + z + absorb(g) + absorb(t)"
    require_table(nestla.fit(TABLE, formula).coefficients(), R["feols"])
    # The corrections for few clusters differ.
    assert_allclose(nestla.fit(TABLE, formula, cluster="g").coefficients()["std_error"], R["feols"]["clustered"], 0.02)


def test_poly_gives_the_contrasts_of_an_ordered_factor():
    require_table(nestla.fit(TABLE, "y ~ C(f, Poly)").coefficients(), R["contr.poly"])


def test_an_effect_that_hardly_bends_is_that_of_tt_with_the_log():
    model = nestla.fit(TABLE, "Surv(time, dead) ~ tv(z)", survival_likelihood="cox")
    ratios = given_theta(model).hazard_ratio({"z": [1]}, {"z": [0]}, [0.2, 0.5, 1])
    assert_allclose(np.log(ratios["estimate"]), R["tt"]["estimate"], rtol=0.01)
    assert_allclose(ratios["std_error"] / ratios["estimate"], R["tt"]["se"], rtol=0.05)


def test_whole_weights_are_repeated_rows_of_coxph_and_bic_counts_them():
    model = nestla.fit(TABLE, "Surv(time, dead) ~ x + z", survival_likelihood="cox", weights="w")
    require_table(model.coefficients(), R["repeated"])
    assert_allclose(model.bic, 2 * np.log(TABLE["w"].sum()) - 2 * R["repeated"]["log_likelihood"], atol=2e-3)


def test_a_spline_of_the_excess_hazard_is_near_that_of_flexsurv():
    model = nestla.fit(TABLE, "Surv(time, dead) ~ z", background_hazard="rate")
    require_table(model.coefficients().loc["z"], R["bhazard"], 0.01)
    assert_allclose(model.predict({"z": [0.5]}).survival_at([0.2, 0.5, 1])[0], R["bhazard"]["survival"], atol=0.025)


def require_moments(draws, mean, sd):
    """Each bound is about three Monte Carlo standard errors, at an effective size of 150."""
    assert_allclose((np.mean(draws, axis=0) - mean) / sd, 0, atol=0.25)
    assert_allclose(np.std(draws, axis=0), sd, rtol=0.17)


def require_posterior(posterior, answer, names):
    """`names` has ours in the order of brms's. A minus marks a log rate, for which brms has the log mean."""
    draws = posterior.to_pandas().assign(**posterior.hyperparameters)
    signs = np.array([-1 if name.startswith("-") else 1 for name in names])
    require_moments(draws[[name.lstrip("-") for name in names]].to_numpy() * signs, *np.transpose([*answer.values()]))


def test_priors_and_predictions_are_those_of_brms():
    priors = {"Intercept": GaussianPrior(0, 1 / 0.5**2), "x": GaussianPrior(0, 1 / 0.2**2), "cor(g)": LKJ(4)}
    priors |= {"slopes": StudentTPrior(3, 0.5, 0.1), "sd(1|g)": HalfNormal(0.5), "sd(z|g)": HalfNormal(0.5)}
    model = nestla.fit(TABLE, "grouped ~ x + z + (1 + z|g)", noise_formula="f", priors=priors)
    posterior = model.sample(TABLE, hyperparameters="integrate", samples=250, warmup=100)
    scale = ["scale:Intercept", "scale:f[T.b]", "scale:f[T.c]"]
    require_posterior(posterior, BRMS["one"], ["Intercept", "x", "z", *scale, "sd(1|g)", "sd(z|g)", "cor(1,z|g)"])
    require_moments(posterior.predict_draws(NEW).mean, **BRMS["epred"])
    require_moments(posterior.simulate(NEW, seed=1), **BRMS["predict"])
    assert_allclose(model.criteria.log_cpo_sum, BRMS["elpd_loo"], atol=1.5)


def test_several_responses_with_tags_extra_zeros_and_censoring_are_those_of_brms():
    priors = {"sd(1|g)": HalfNormal(1)}
    zeros = dict.fromkeys(["zero:Intercept", "zero:z"], GaussianPrior(0, 1 / 2**2)) | priors
    count = Submodel(TABLE, "count ~ x + (1|p|g)", family="zero-inflated-poisson", zero_formula="z", priors=zeros)
    yes = Submodel(TABLE, "yes ~ x + (1|p|g)", priors=priors)
    time = Submodel(TABLE, "Surv(time, dead) ~ z", survival_likelihood="exponential")
    joint = nestla.fit_joint({"count": count, "yes": yes, "time": time})
    names = ["count:Intercept", "yes:Intercept", "-time:Intercept", "count:x", "count:zero:Intercept", "count:zero:z"]
    names += ["yes:x", "-time:z", "count:sd(1|g)", "yes:sd(1|g)", "cor(count:1,yes:1|g)"]
    require_posterior(joint.sample(hyperparameters="integrate", samples=600, warmup=100), BRMS["joint"], names)
