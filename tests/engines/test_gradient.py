"""The gradient of the log marginal likelihood against finite differences, for every family and every term."""

import numpy as np
import pytest
from support import FURTHER_RESPONSES, GRAPHS, RESPONSES, require_exact_gradient, simulated

import nestla
from nestla.families import FAMILIES
from nestla.terms import CALLABLE_TERMS

TERMS = [
    "s(x, k=8)", "s(x, k=8, periodic=true)", "s(x, k=6, by=f)", "s(x, k=6, by=z)", "te(x, z, k=4)",
    "group(g) + (1|h)", "(1 + z|g)", "(1 + x + z|h)", "(1 + z||g)", "rw1(t) + rw1(g)", "rw2(t)",
    "rw2(g)", "ar1(t)", "ar1(x)", "seasonal(t, period=4)", "midas(x, z, w, order=1)", "besag(g, graph=G)",
    "bym2(g, graph=G)", "proper_car(g, graph=G)", "sar(g, graph=G)", "ar1(h, group=w, over=ar1)",
    "rw2(t, group=h, over=rw1)", "bym2(h, graph=H, group=t, over=ar1)", "sar(h, graph=H, group=f)",
    "matern(x, z, mesh=0.2, anisotropic=true, nu=2)", "matern(x, z, mesh=0.2, anisotropic=true, by=w)",
    "matern(x, z, mesh=0.2)", "matern(x, group=f, mesh=0.01)",
    "besag(h, graph=H) + rw1(t) + spacetime(h, t, graph=H, order=2)",
    "dynamic_spatial_panel(h, f, graphs=P)", "midas_parametric(x, z, w, kernel=exp_almon)",
    "absorb(h) + (1|g)", "related(h, covariance=A)", "ti(x, z, k=4)", "s(x, z, k=10)", "s(x, g, bs=fs, k=4)",
    "rw2(t, group=f) + seasonal(h, period=3, group=t)", "bym2(h, graph=H, group=g)", "ar1(g, group=w, over=rw1)",
    "s(x, shape=concave, k=6) + (1|g)", "s(z, shape=monotone_increasing, k=5, by=f) + s(x, k=6)",
    "linear(z, min=0) + linear(w, min=-0.1, max=0.05) + linear(t, max=0) + s(x, k=6)",
]  # fmt: skip
MATRICES = {"A": (0.6 ** np.abs(np.subtract.outer(range(7), range(7))), range(7))}
CASES = [
    *((family, "s(x, k=6) + (1|g) + rw1(t)", {}) for family in RESPONSES),
    *((family, "s(x, k=6) + (1|h)", {"weights": "w", "frequencies": "w"}) for family in RESPONSES),
    *((family, "x + (1|h)", {}) for family in FURTHER_RESPONSES if family != "beta-binomial"),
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
    assert {family.key for family in FAMILIES} <= {*RESPONSES, *FURTHER_RESPONSES, "bernoulli"}
    functions = {name for term in CALLABLE_TERMS for name in term.functions} - {"copy"}  # It needs a joint model.
    assert all(f"{name}(" in " ".join(TERMS) for name in functions)


@pytest.mark.parametrize(("family", "terms", "options"), CASES, ids=str)
def test_gradient_matches_finite_differences(family, terms, options):
    fit = nestla.fit(simulated(family), f"y ~ {terms}", family=family, graphs=GRAPHS, matrices=MATRICES, **options)._fit
    require_exact_gradient(fit)
