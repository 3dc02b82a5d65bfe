"""An argument of the wrong type gets one of our errors, and never NumPy's or Python's."""

import inspect
from contextlib import suppress

import numpy as np
import pytest
from support import simulated

import nestla

DATA = simulated("gaussian")[:80]
MODEL = nestla.fit(DATA, "y ~ s(x) + (1|g)")
DECLARED = nestla.LGM("y", nestla.Gaussian(), nestla.Fixed("1 + x"))
STRANGE = (None, 3, ["zz"], [1.5], {"a": 1}, np.array([1.0, 2.0]), DATA.x, object())
CALLS = [
    (nestla.fit, DATA, "y ~ x"),
    (MODEL.predict, DATA),
    (MODEL.simulate, DATA, 5),
    (MODEL.contrast, DATA, DATA),
    (MODEL.term_effects, "s(x)"),
    (MODEL.random_effects, "g"),
    (MODEL.latent_marginals,),
    (MODEL.residuals,),
    (MODEL.save, "model"),
    (nestla.load, "model"),
    (nestla.load_model, "model"),
    (nestla.load_graph_file, "graph"),
    (nestla.LGM, "y", nestla.Gaussian(), nestla.Fixed("x")),
    (DECLARED.fit, DATA),
    (DECLARED.fit(DATA).linear_combinations, np.ones((1, 2))),
    (nestla.Hyperparameter, "a", 1.0),
    (nestla.AR1, "a", "t"),
    (nestla.MIDAS, "a", ["x", "z", "t"]),
    (nestla.Matern, "a", ["x"]),
    (nestla.Poisson,),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].__qualname__)
def test_only_our_errors_are_raised(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, *arguments = call
    signature, foreign = inspect.signature(function), []
    for name, value in ((name, value) for name in signature.parameters for value in STRANGE):
        try:
            with suppress(nestla.NestlaError):
                function(**signature.bind(*arguments).arguments | {name: value})
        except Exception as error:
            foreign.append((name, type(value).__name__, error))
    assert not foreign


def test_names_may_come_in_any_collection():
    expected = MODEL.predict(DATA, exclude="(1|g)")
    assert MODEL.predict(DATA, exclude=np.array(["(1|g)"])).equals(expected)
    assert MODEL.predict(DATA, exclude=None).equals(MODEL.predict(DATA))
