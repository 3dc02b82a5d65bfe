import numpy as np
import pytest
from dense import besag_covariance, lattice
from numpy.testing import assert_allclose
from scipy import integrate, linalg, optimize

import nestla
from nestla import PCBYM2Phi

W = linalg.block_diag(lattice(3, 12), lattice(1, 40), 0)


def fitted(prior, name="phi(bym2(r))"):
    r = np.arange(154) % 77
    return nestla.fit(
        {"r": r, "y": np.sin(r / 4) + np.sin(np.arange(154.0) ** 2) + np.sin(r**3) / 2},
        "y ~ bym2(r, graph=W)",
        graphs={"W": W},
        priors={name: prior},
    )


def test_the_density_is_that_of_the_eigenvalues(tmp_path):
    model = nestla.load(fitted(PCBYM2Phi(0.4, 0.7)).save(tmp_path / "model.npz"))
    prior, excess = model._fit.problem.parameters[-1].prior, np.linalg.eigvalsh(besag_covariance(W))[2:] - 1

    def distance(phi):
        return np.sum(phi * excess - np.log1p(phi * excess)) ** 0.5

    rate = optimize.brentq(lambda rate: np.expm1(-rate * distance(0.4)) / np.expm1(-rate * distance(1)) - 0.7, 1e-6, 50)
    for phi in (1e-6, 1e-3, 0.3, 0.9, 1 - 1e-6):
        slope = np.sum(phi * excess**2 / (1 + phi * excess)) / (2 * distance(phi))
        density = rate * slope * np.exp(-rate * distance(phi)) / -np.expm1(-rate * distance(1))
        assert_allclose(prior.logpdf(phi), np.log(density), atol=2e-5)
    assert_allclose(integrate.quad(lambda phi: np.exp(prior.logpdf(phi)), 0, 0.4)[0], 0.7, rtol=1e-6)
    assert "PCBYM2Phi(upper=0.4, alpha=0.7)" in str(model.summary())


def test_it_needs_a_graph_and_an_attainable_alpha():
    with pytest.raises(ValueError, match="alpha above"):
        fitted(PCBYM2Phi(0.5, 0.3))
    with pytest.raises(ValueError, match="only be the prior of its phi"):
        fitted(PCBYM2Phi(), "sd(bym2(r))")
