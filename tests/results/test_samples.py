import _thread
import pickle
import threading
import tracemalloc
from dataclasses import replace

import arviz
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import coefficients, simulated

import nestla
from nestla.engines.mcmc.config import SamplingConfig

DATA = simulated("poisson").assign(arm=lambda d: np.where(d.g % 2, "a", "b"))
RUN = {"samples": 300, "warmup": 100, "chains": 2}


@pytest.fixture(scope="module")
def model():
    return nestla.fit(DATA, "y ~ z + C(arm) + s(x, k=6) + (1 + z|h) + rw2(t) + offset(log(w))", family="poisson")


@pytest.fixture(scope="module")
def posterior(model):
    return model.sample(DATA, **RUN)


@pytest.mark.parametrize(
    ("size", "rows", "samples", "chains"),
    [
        (1, 9, 500, 2),
        (2, 9, 1149, 2),
        (8, 9, 7988, 2),
        (50, 9, 10_000, 2),
        (51, 9, 10_000, 4),
        (4096, 9, 4096, 4),
        (9, 10**5, 5000, 2),
        (9, 10**8, 500, 2),
    ],
)
def test_defaults_follow_the_size_of_the_model(size, rows, samples, chains):
    expected = {"n_samples": samples, "n_warmup": samples, "n_chains": chains, "target_accept": 0.8, "seed": 42}
    assert SamplingConfig.resolve(size, rows, *[None] * 5).to_dict() == expected


@pytest.mark.parametrize(
    "bad",
    [{"samples": 0}, {"warmup": -1}, {"chains": 1.5}, {"target_accept": 1}, {"seed": -1}, {"method": "gibbs"}],
    ids=str,
)
def test_an_argument_out_of_range_is_named(model, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        model.sample(DATA, **bad)


def test_members_describe_the_draws(model, posterior):
    assert posterior.coefficient_names == tuple(coefficients(model).index)
    assert repr(posterior).startswith(
        f"PosteriorSamples(n_draws=600, n_coeffs={len(coefficients(model))}, method='nuts', rhat=1.0"
    )
    assert (posterior.is_exact, posterior.converged, posterior.pareto_k, posterior.family_kind) == (
        True,
        True,
        None,
        "log",
    )
    assert posterior.to_numpy() is posterior.samples
    assert posterior.samples.flags.c_contiguous
    table = posterior.summary(0.8).coefficients_frame()
    assert_allclose(table[["ci_lower", "ci_upper"]], posterior.to_pandas().quantile([0.1, 0.9]).T)
    assert "<td>s(x).3</td>" in posterior.summary()._repr_html_()
    assert_array_equal(pickle.loads(pickle.dumps(posterior)).samples, posterior.samples)


def test_indexing(posterior):
    for key in ("C(arm)[T.b]", "beta_2", "beta_C(arm)[T.b]", "beta_C(arm)", "beta_arm"):
        assert_array_equal(posterior[key], posterior.samples[:, 2])
    assert posterior[0].shape == next(iter(posterior)).shape == (posterior.n_coeffs,)
    assert len(posterior[posterior["z"] > np.median(posterior["z"])]) <= len(posterior) / 2
    for key in ("arm", "beta_999", "beta_s(x)"):
        with pytest.raises(KeyError):
            posterior[key]


def test_arviz_finds_the_same_diagnostics(posterior):
    container = posterior.to_arviz()
    assert_allclose(max(map(float, arviz.rhat(container).data_vars.values())), posterior.rhat)
    assert_allclose(min(map(float, arviz.ess(container).data_vars.values())), posterior.ess)
    assert container.sample_stats["diverging"].sum() == posterior.n_divergent


def test_arviz_keeps_coefficients_named_as_its_dimensions():
    data = DATA.assign(draw=DATA.x, chain=DATA.z)
    draws = nestla.fit(data, "y ~ draw + chain").sample(data, method="laplace", samples=20)
    for name in ("draw", "chain"):
        assert_array_equal(draws.to_arviz().posterior[f"`{name}`"].to_numpy().ravel(), draws[name])


def test_a_trace_plot_has_a_row_per_coefficient(posterior):
    figures = posterior.plot_trace(), posterior.plot_trace(coefficients=["beta_z", -1])
    assert [len(figure.axes) for figure in figures] == [16, 4]
    assert_array_equal(figures[1].axes[0].lines[1].get_ydata(), posterior["z"][300:])
    plt.close("all")


def test_predictions_are_the_design_times_the_draws(model, posterior):
    new = DATA[:40].assign(x=lambda d: d.x.mask(d.index == 3))
    eta = posterior.samples @ model.design_matrix(new).T + np.log(new.w.to_numpy())
    draws, summary = posterior.predict_draws(new), posterior.predict(new, level=0.9)
    assert_allclose(draws.eta, eta, atol=1e-9)
    assert_allclose([summary["mean_lower"], summary["mean_upper"]], np.quantile(np.exp(eta), [0.05, 0.95], axis=0))
    assert_allclose(list(summary.values()), list(draws.summary(0.9).values()))
    assert np.isnan(summary["mean"]).nonzero()[0].tolist() == [3]


def test_chunks_change_nothing_and_bound_the_memory(posterior):
    new = DATA.sample(20_000, replace=True, random_state=0).assign(h=lambda d: d.g % 9, t=lambda d: d.t + 3)
    tracemalloc.start()
    chunked = posterior.predict(new)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * posterior.n_draws * 4096
    assert_array_equal(list(chunked.values()), list(posterior.predict(new, chunk_size=None).values()))
    assert_array_equal(*(list(posterior.predict(new[:50], chunk_size=size).values()) for size in (1, 999)))


def test_draws_without_a_model_cannot_predict(posterior, tmp_path):
    with pytest.raises(RuntimeError, match="no model"):
        nestla.load_posterior(replace(posterior, _fit=None).save(tmp_path / "bare")).predict(DATA)


def test_other_rows_are_sampled_with_the_fitted_bases():
    priors = {"sigma": 1}
    half, model = DATA[:150].assign(y=lambda d: d.y + 10), nestla.fit(DATA, "y ~ x + f", priors=priors)
    expected = coefficients(nestla.fit(half, "y ~ x + f", priors=priors))
    assert_allclose(model.sample(half, samples=5000).mean, expected.estimate, atol=0.02)
    with pytest.raises(nestla.DataContractError, match="no column 'y'"):
        model.sample(half.drop(columns="y"))
    with pytest.raises(nestla.DataContractError, match=r"Row 0 has a level or time of \(1\|h\) that the fit never saw"):
        nestla.fit(DATA, "y ~ (1|h)").sample(DATA.assign(h=-1))


def test_laplace_draws_report_how_good_they_are():
    data = simulated(rows=2000)
    exact, near = (
        nestla.fit(data, "y ~ s(x)").sample(data, method="laplace"),
        nestla.fit(data, "y ~ x", noise_formula="x").sample(data),
    )
    assert (exact.pareto_k, exact.rhat, exact.ess, exact.is_exact) == (-np.inf, 1.0, exact.n_draws, False)
    assert (near.method, near.coefficient_names[-1]) == ("laplace", "scale:x")
    assert near.pareto_k < 0.7
    sparse = {"g": np.arange(200), "y": np.arange(200) % 5 // 4}
    with pytest.warns(nestla.NestlaWarning, match='method="nuts"'):
        nestla.fit(sparse, "y ~ (1|g)", priors={"sd(1|g)": 4}).sample(sparse, method="laplace", samples=500)


def test_an_interrupt_stops_a_long_run(model):
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.sample(DATA, samples=10, warmup=10**9)
