"""The gradient of the evidence against finite differences, for every family and every term."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import GRAPHS, RESPONSES, central_difference, simulated

import nestla
from nestla.families import FAMILIES
from nestla.laplace.likelihood import likelihood_of
from nestla.laplace.mode import Newton
from nestla.laplace.slopes import evidence_slopes
from nestla.laplace.space import Chart, Space
from nestla.runtime.threads import running
from nestla.terms import CALLABLE_TERMS

TERMS = [
    "s(x, k=8)", "s(x, k=8, periodic=true)", "s(x, k=6, by=f)", "s(x, k=6, by=z)", "te(x, z, k=4)",
    "group(g) + (1|h)", "(1 + z|g)", "(1 + x + z|h)", "(1 + z||g)", "rw1(t) + rw1(g)", "rw2(t)",
    "rw2(g)", "ar1(t)", "ar1(x)", "seasonal(t, period=4)", "midas(x, z, w, order=1)", "besag(g, graph=G)",
    "bym2(g, graph=G)", "proper_car(g, graph=G)", "sar(g, graph=G)", "ar1(h, group=w, over=ar1)",
    "rw2(t, group=h, over=rw1)", "bym2(h, graph=H, group=t, over=ar1)", "sar(h, graph=H, group=f)",
    "matern(x, z, mesh=0.2)", "matern(x, group=f)", "besag(h, graph=H) + rw1(t) + spacetime(h, t, graph=H, order=2)",
    "ti(x, z, k=4)", "s(x, z, k=10)", "s(x, g, bs=fs, k=4)",
    "rw2(t, group=f) + seasonal(h, period=3, group=t)", "bym2(h, graph=H, group=g)", "ar1(g, group=w, over=rw1)",
]  # fmt: skip
CASES = [
    *((family, "s(x, k=6) + (1|g) + rw1(t)", {}) for family in RESPONSES),
    *((family, "s(x, k=6) + (1|h)", {"weights": "w", "frequencies": "w"}) for family in RESPONSES),
    *((family, term, {}) for family in ("gaussian", "poisson") for term in TERMS),
    *(
        (family, "s(x, k=6) + (1|h)", {"noise_formula": "s(z, k=5) + (1|h)"})
        for family in ("gaussian", "nbinomial", "gamma", "beta", "student-t", "tweedie")
    ),
    ("zero-inflated-nbinomial", "s(x, k=6) + (1|h)", {"zero_formula": "s(z, k=5)"}),
    *(("binomial", "s(x, k=6) + (1|g)", {"link": link}) for link in ("probit", "cloglog")),
    ("gaussian", "(1 + x + z|h)", {"priors": {"cor(1,x|h)": nestla.GaussianPrior(0, 1)}}),
]


def test_every_family_and_term_has_a_case():
    assert {family.key for family in FAMILIES} <= {*RESPONSES, "bernoulli"}
    assert all(f"{name}(" in " ".join(TERMS) for term in CALLABLE_TERMS for name in term.functions)


@pytest.mark.parametrize(("family", "terms", "options"), CASES, ids=str)
def test_gradient_matches_finite_differences(family, terms, options):
    fit = nestla.fit(simulated(family), f"y ~ {terms}", family=family, graphs=GRAPHS, **options)._fit
    problem, space = fit.problem, Space(fit.problem.parameters)
    with running(1):
        likelihood, start = likelihood_of(problem), Chart(space, space.start)
        chart = Chart(space, start.moved(np.random.default_rng(0).uniform(-0.3, 0.3, space.start.size)))

        def mode_at(theta):
            return Newton(problem, likelihood, theta).converge(fit.mode.x, tolerance=1e-11)

        slopes = evidence_slopes(mode_at(chart.theta), likelihood)
        for direction, gradient, move in zip(
            np.eye(space.start.size), slopes.gradient @ chart.slopes, (slopes.moves @ chart.slopes).T, strict=True
        ):

            def evidence_and_mode(step, direction=direction):
                mode = mode_at(chart.moved(step * direction))
                return np.append(-mode.log_evidence, mode.x)

            assert_allclose([gradient, *move], central_difference(evidence_and_mode, 2e-3), rtol=1e-6, atol=2e-6)
