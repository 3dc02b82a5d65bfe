"""The curves of a `by` factor give the same answers in the sparse part of H as in its dense border."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import require_exact_gradient, simulated

import nestla
from nestla.terms.smooths import smooth


@pytest.mark.parametrize(
    ("family", "formula", "options"),
    [
        ("gaussian", "y ~ s(z, k=5) + s(x, by=C(h), k=12) + (1|g)", {}),
        ("poisson", "y ~ te(x, z, by=C(h), k=4)", {}),
        ("gaussian", "y ~ z + s(x, by=C(t), k=5)", {"cluster": "g"}),
    ],
)
def test_the_layout_changes_no_answer(family, formula, options, monkeypatch, tmp_path):
    table = simulated(family, 700, groups=30)
    dense = nestla.fit(table, formula, family=family, **options)
    monkeypatch.setattr(smooth, "_SMALL_TERM", 0)
    monkeypatch.setattr(smooth, "_ROW_COST", 0)
    model = nestla.fit(table, formula, family=family, **options)
    assert model._fit.problem.pattern.sparse_size > dense._fit.problem.pattern.sparse_size

    found, expected = (own.predict(table, interval=0.95) for own in (model, dense))
    assert_allclose((found.eta - expected.eta) / expected.effective_se, 0, atol=0.01)
    assert_allclose(found.effective_se, expected.effective_se, rtol=0.02)
    tests = ([np.log(term["p_value"] + 1e-30) for term in own.summary().smooth_terms] for own in (model, dense))
    assert_allclose(*tests, rtol=0.01, atol=0.01)
    assert_allclose(nestla.load(model.save(tmp_path / "model.npz")).predict(table, interval=0.95), found, rtol=1e-7)


def test_many_levels_leave_the_border_and_have_exact_gradients(monkeypatch):
    monkeypatch.setattr(smooth, "_SMALL_TERM", 0)
    fit = nestla.fit(simulated("poisson", 100), "y ~ s(x, by=C(h), k=12)", family="poisson")._fit
    assert fit.problem.pattern.border_size == 7
    require_exact_gradient(fit)
