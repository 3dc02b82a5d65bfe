import ast
import logging
from pathlib import Path

import numpy as np
import pytest
from support import simulated

import nestla
from nestla.engines.inla import conditional
from nestla.numerics.runtime.threads import parallel_map, running
from nestla.numerics.runtime.trace import record, tracing


def test_the_steps_lead_to_the_fit_and_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "nestla"):
        model = nestla.fit(simulated(), "y ~ s(x, k=8) + (1|h)")
    trace = model.trace
    assert list(trace.kind[-1:]) == ["fit"]
    assert trace.query("kind == 'step'").log_marginal_likelihood.max() == pytest.approx(model.log_marginal_likelihood)
    assert [each.getMessage().partition(":")[0] for each in caplog.records] == list(trace.kind)


def test_a_basis_that_grows_is_fitted_again(rng):
    x = rng.uniform(size=2000)
    fits = nestla.fit({"x": x, "y": np.sin(60 * x) + rng.normal(0, 0.3, 2000)}, "y ~ s(x)").trace.query("kind == 'fit'")
    assert fits.message.nunique() == len(fits) > 1


def test_a_failure_that_the_fit_gets_past_is_recorded(monkeypatch):
    def fail(*_):
        raise nestla.InferenceConvergenceError("It did not settle.")

    monkeypatch.setattr(conditional, "propagate", fail)
    model = nestla.fit(simulated("poisson"), "y ~ x + (1|h)", family="poisson", hyperparameters="integrate")
    assert model.trace.query("kind == 'failure'").message.str.endswith("It did not settle.").any()


def test_events_on_other_threads_are_kept():
    with running(2), tracing() as events:
        parallel_map(lambda index: record("step", str(index)), range(2000))
    assert len(events) == 2000


def test_no_handler_swallows_an_inference_error_in_silence():
    names = {"NestlaError", "InferenceError", "InferenceConvergenceError", "OptimizationError"}

    def mentions(node, wanted):
        return any(isinstance(each, ast.Name) and each.id in wanted for each in ast.walk(node))

    for path in (Path(nestla.__file__).parent / "engines").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and mentions(node.func, {"suppress"}):
                assert not mentions(node, names), f"{path.name}:{node.lineno}"
            if isinstance(node, ast.ExceptHandler) and mentions(node.type, names):
                assert mentions(node, {"record"}) or isinstance(node.body[-1], ast.Raise), f"{path.name}:{node.lineno}"
