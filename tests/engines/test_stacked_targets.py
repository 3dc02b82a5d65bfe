"""A target from a stack is the one that a factor of its own gives, but for a rotation of z."""

from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import GRAPHS, simulated

import nestla
from nestla.engines.fitting.integrating import integral_from
from nestla.engines.mcmc.joint_target import Whitener
from nestla.engines.mcmc.proposals import Proposals
from nestla.engines.mcmc.stacked_targets import StackedTarget, StackedTargets


def whitener_of(family, formula, **options):
    model = nestla.fit(simulated(family), formula, family=family, graphs=GRAPHS, hyperparameters="integrate", **options)
    fit = model._fit
    return fit.problem, fit.mode, Proposals(integral_from(fit, fit.problem)), None


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("gaussian", "y ~ x + I(2 * x) + (1 + z|h)"),
        ("gaussian", "y ~ s(x, k=6) + rw2(t)"),
        ("poisson", "y ~ x + rw1(t) + (1|g)"),
        ("nbinomial", "y ~ x + ar1(t)"),
    ],
)
def test_a_stack_gives_the_joint_density_of_a_single_factor(monkeypatch, rng, family, formula):
    arguments = whitener_of(family, formula)
    stacked, none = Whitener(*arguments), np.zeros(0)
    monkeypatch.setattr(StackedTargets, "suits", lambda *_: False)
    single = Whitener(*arguments)
    for place, ours in islice(stacked.ahead(arguments[2].independent(rng)), 5):
        theirs, z = single.at(place, none).target, rng.normal(size=(1, ours.size))
        assert isinstance(ours, StackedTarget)
        assert ours.level == pytest.approx(theirs.level, abs=1e-6)
        assert_allclose(stacked.at(place, none).target.coefficients(z), ours.coefficients(z), atol=1e-9)
        z -= z @ ours.root.idle.T @ ours.root.idle
        same = theirs.whitened(ours.coefficients(z)[:, 0], z[0], rng)[None]
        same -= same @ (idle := theirs._mode.factor.idle) @ idle.T
        assert_allclose(ours(z)[0], theirs(same)[0], atol=1e-6)
        assert np.linalg.norm(z) == pytest.approx(np.linalg.norm(same))
        z, step = rng.normal(size=z.shape), 1e-5 * rng.normal(size=z.shape)
        assert_allclose(ours(z + step)[0] - ours(z - step)[0], 2 * np.vecdot(ours(z)[1], step), rtol=1e-5)


def test_a_place_that_fails_leaves_the_targets_of_the_others(rng):
    arguments = whitener_of("gaussian", "y ~ x + (1 + z|h)")
    whitener, places = Whitener(*arguments), list(islice(arguments[2].independent(rng), 3))
    broken = places[1]._replace(theta=np.full(4, np.nan))
    whole, holed = (
        [target and target.level for _, target in whitener.ahead(iter(some))]
        for some in (places, [places[0], broken, places[2]])
    )
    assert holed == [pytest.approx(whole[0]), None, pytest.approx(whole[2])]
