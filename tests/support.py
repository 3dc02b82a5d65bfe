"""What several test modules share."""

import re
from copy import copy
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from dense import lattice
from numpy.testing import assert_allclose
from scipy.special import expit

from nestla.engines.fitting.fit import Fit
from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.newton import Newton
from nestla.engines.laplace.space import Chart, Space
from nestla.engines.likelihoods.choice import likelihood_of
from nestla.numerics.runtime.threads import running

GRAPHS = {"G": lattice(8, 10), "H": lattice(1, 7)}  # for the columns g and h of `simulated`
GRAPHS["P"] = {f: lattice(1, 7) if f == "b" else {0: {3: 2.0, 6: 1.0}, 3: [6], 6: []} for f in "abc"}  # for h, by f
RESPONSES = {
    "gaussian": lambda rng, eta: rng.normal(eta, 0.5),
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta + 1)),
    "nbinomial": lambda rng, eta: rng.poisson(np.exp(eta + 1) * rng.gamma(3, 1 / 3, eta.size)),
    "gamma": lambda rng, eta: np.exp(eta) * rng.gamma(4, 1 / 4, eta.size),
    "beta": lambda rng, eta: rng.beta(20 * expit(eta), 20 * expit(-eta)),
    "student-t": lambda rng, eta: eta + 0.4 * rng.standard_t(4, eta.size),
    "tweedie": lambda rng, eta: rng.gamma(rng.poisson(2 * np.exp(eta / 2)), np.exp(eta / 2) / 2),
    "zero-inflated-poisson": lambda rng, eta: rng.poisson(np.exp(eta + 2)) * (rng.random(eta.size) > 0.3),
    "zero-inflated-nbinomial": lambda rng, eta: (
        rng.poisson(np.exp(eta + 2.5) * rng.gamma(4, 1 / 4, eta.size)) * (rng.random(eta.size) > 0.3)
    ),
    "ordinal": lambda rng, eta: np.searchsorted([-1.5, 0, 2], rng.logistic(2 * eta)) + 1,
}


def _past_a_hurdle(draw):
    def respond(rng, eta):
        y = draw(rng, eta)
        while (y == 0).any():
            y = np.where(y == 0, draw(rng, eta), y)
        return y * (rng.random(eta.size) > 0.3)

    return respond


def _ordered_beta(rng, eta):
    latent = rng.logistic(eta)
    return np.select([latent < -2, latent > 2.5], [0, 1], RESPONSES["beta"](rng, eta))


# These share the code of the families above that is slow to test, so they have fewer tests of their own.
FURTHER_RESPONSES = {
    "lognormal": lambda rng, eta: rng.lognormal(eta, 0.5),
    "hurdle-lognormal": _past_a_hurdle(lambda rng, eta: rng.lognormal(eta, 0.5)),
    **{f"hurdle-{key}": _past_a_hurdle(RESPONSES[key]) for key in ("poisson", "nbinomial", "gamma")},
    "beta-binomial": lambda rng, eta: rng.binomial(12, rng.beta(8 * expit(eta), 8 * expit(-eta))),
    "nbinomial1": lambda rng, eta: rng.negative_binomial(np.exp(eta + 1) / 1.5, 0.4),
    "com-poisson": lambda rng, eta: rng.binomial(np.rint(3 * np.exp(eta + 1)).astype(int), 1 / 3),
    "quasipoisson": lambda rng, eta: rng.negative_binomial(np.exp(eta + 1) / 1.5, 0.4),
    "quasibinomial": RESPONSES["beta"],
    "ordered-beta": _ordered_beta,
    "inverse-gaussian": lambda rng, eta: rng.wald(np.exp(eta), 8),
    "multinomial": lambda rng, eta: rng.gumbel([0 * eta, eta, -eta]).argmax(axis=0),
    "shash": lambda rng, eta: eta + 0.3 * np.sinh((np.arcsinh(rng.normal(size=eta.size)) + 0.4) / 0.8),
    "gev": lambda rng, eta: eta + 0.4 * np.expm1(0.15 * rng.gumbel(size=eta.size)) / 0.15,
    "quantile": RESPONSES["student-t"],
}


def simulated(family="gaussian", rows=300, seed=0, groups=80):
    """Covariates x and z, a factor f, many groups g, a few groups h, times t, and a response y."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(size=(2, rows))
    g, h, t = (rng.integers(count, size=rows) for count in (groups, 7, 25))
    effects = rng.normal(0, 0.4, (3, max(groups, 7)))
    eta = np.sin(5 * x) * (0.5 + z) + effects[0, g] + effects[1, h] + z * effects[2, h] + 0.4 * np.cos(t / 4)
    columns = {"x": x, "z": z, "f": rng.choice(list("abc"), rows), "g": g, "h": h, "t": t}
    return pd.DataFrame(columns).assign(w=rng.integers(1, 4, rows), y=(RESPONSES | FURTHER_RESPONSES)[family](rng, eta))


def coefficients(model):
    return model.summary().coefficients_frame().set_index("name")


def given_theta(model):
    """The same model, with intervals that take its hyperparameters as known."""
    held = copy(model)
    held._fit = Fit(model._fit.mode, model._fit.record.given_theta())
    return held


def central_difference(function, step=1e-3):
    """The derivative at 0, by a rule of the fourth order."""
    return (8 * (function(step) - function(-step)) - function(2 * step) + function(-2 * step)) / (12 * step)


def patterned():
    """A table that R can build too, with i <- 0:199 and the same arithmetic."""
    i = np.arange(200)
    x, z, u = i / 199, i * 37 % 101 / 100, i * 53 % 89 / 88
    y = np.sin(6 * x) + z**2 + 0.5 * u + 0.3 * (i % 3) + 0.4 * np.cos(2 * (i % 8)) + 0.4 * np.sin(i * i)
    return pd.DataFrame({"x": x, "z": z, "u": u, "f": (i % 3).astype(str), "g": i % 8, "y": y, "n": np.exp(y) // 1})


def require_exact_gradient(fit):
    """Check the derivatives in θ of the log marginal likelihood and of the mode, near where the search starts."""
    problem, space = fit.problem, Space(fit.problem.parameters)
    inside = space.start + space.is_free * (
        space.start < space.limits[0] + 0.4
    )  # A limit would cut a difference short.
    with running(1):
        likelihood, start = likelihood_of(problem), Chart(space, inside)
        chart = Chart(space, start.moved(np.random.default_rng(0).uniform(-0.3, 0.3, space.start.size)))

        def mode_at(theta):
            return Newton(problem, likelihood, theta).converge(fit.mode.x, tolerance=1e-11)

        slopes = objective_derivatives(mode_at(chart.theta), likelihood)
        for direction, gradient, move in zip(
            np.eye(space.start.size),
            slopes.gradient @ chart.jacobian,
            (slopes.dx_dtheta @ chart.jacobian).T,
            strict=True,
        ):

            def evidence_and_mode(step, direction=direction):
                mode = mode_at(chart.moved(step * direction))
                return np.append(-mode.log_marginal_likelihood, mode.x)

            assert_allclose([gradient, *move], central_difference(evidence_and_mode, 2e-3), rtol=1e-6, atol=2e-6)


def require_same_output(page, rerun):
    """The words are the same. Numbers can differ a little on another processor, and those from draws a little more."""
    pages = [re.split(r"(-?\d[\d,]*\.?\d*(?:e-\d+)?)", " ".join(text.split())) for text in (page, rerun)]
    shown, found = ([word.strip() for word in parts[::2]] for parts in pages)
    assert found == shown, "Run `make docs`."
    for shown, found in zip(*([number.replace(",", "") for number in parts[1::2]] for parts in pages), strict=True):
        last_place = 10.0 ** Decimal(shown).as_tuple().exponent
        assert float(found) == pytest.approx(float(shown), rel=0.05, abs=1.5 * last_place), "Run `make docs`."
