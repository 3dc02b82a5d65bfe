"""Every structured term through the whole of a model's life."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import GRAPHS, simulated

import nestla

TERMS = [
    "besag(g, graph=G)", "bym2(g, graph=G)", "proper_car(g, graph=G)", "sar(g, graph=G)", "seasonal(t, period=4)",
    "midas(x, z, w, order=1)", "bym2(h, graph=H, group=t, over=ar1)", "rw2(t, group=f)",
    "dynamic_spatial_panel(h, f, graphs=P)", "matern(x, z, mesh=0.2)", "matern(x, group=f)",
    "matern(x, z, mesh=0.3, anisotropic=true, nu=2, by=w)", "rw2(t, group=f, by=w)",
    "besag(h, graph=H) + rw1(t) + spacetime(h, t, graph=H, interaction=IV)",
]  # fmt: skip


@pytest.mark.parametrize("terms", TERMS)
def test_fit_summarise_save_and_sample(tmp_path, terms):
    data = simulated("poisson")
    model = nestla.fit(data, f"y ~ {terms}", family="poisson", graphs=GRAPHS)
    expected = model.predict(data, interval=0.9)
    for copy in (nestla.load(model.save(tmp_path / "model.npz")), pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.predict(data, interval=0.9), expected, rtol=1e-9)
        assert str(copy.summary()) == str(model.summary())
    posterior = copy.sample(data, samples=200, warmup=100, chains=2)
    eta = posterior.predict_draws(data).eta
    assert_allclose(posterior.samples @ model.design_matrix(data).T, eta, atol=1e-9)
    assert np.abs((eta.mean(axis=0) - expected.eta) / expected.effective_se).max() < 0.6
