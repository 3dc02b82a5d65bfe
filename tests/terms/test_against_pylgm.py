"""The expected values are those of pyLGM 0.6.1."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from nestla import AR1, BYM2, LGM, MIDAS, SAR, Besag, Fixed, Poisson, ProperCAR, Seasonal, SpaceTime
from nestla.effects import DynamicSpatialPanel, MIDASParametric

GRAPH = {"0": ["1", "2"], "1": ["0", "2"], "2": ["0", "1", "3"], "3": ["2"], "4": ["5"], "5": ["4"]}
GRAPHS = {t: GRAPH if t % 2 else {"0": {"1": 2.0, "5": 1.0}, "1": ["2"], "2": [], "5": ["0"]} for t in range(12)}


@pytest.mark.parametrize(
    ("effect", "evidence", "first", "second_label"),
    [
        (Besag("e", "r", GRAPH, 2.0), -169.9280091, -0.3622446, "e:1"),
        (BYM2("e", "r", GRAPH, 2.0, 0.7), -159.8812158, -0.5993898, "e:1"),
        (ProperCAR("e", "r", GRAPH, 0.8, 2.0), -158.6165626, -0.4956567, "e:1"),
        (SAR("e", "r", GRAPH, 0.6, 2.0), -159.0909335, -0.6395480, "e:1"),
        (Seasonal("e", "t", 4, 2.0, 1e-6), -206.8400386, 0.0204766, "e:1"),
        (MIDAS("e", ("a", "b", "c"), 2.0, 2, 1e-6), -190.2291593, 0.1521797, "e:b"),
        (AR1("e", "t", 2.0, 0.6, "r"), -181.8257741, -0.5203836, "e:0@1"),
        (SpaceTime("e", "r", "t", GRAPH, "II", 2, 2.0), -189.6704947, 0.0947918, "e:0|1"),
        (SpaceTime("e", "r", "t", GRAPH, "IV", 1, 2.0), -192.0006132, -0.0431145, "e:0|1"),
        (DynamicSpatialPanel("e", "r", "t", GRAPHS, 0.4, 0.5, -0.2, 2.0), -192.0166851, -0.3573650, "e:1@0"),
        (MIDASParametric("e", ("a", "b", "c"), "beta", 1.5, 3.0), -179.4288261, 0.2005030, "e:e"),
        (MIDASParametric("e", ("a", "b", "c"), "exp_almon", 0.4, -0.3), -180.0326671, 0.1689719, "e:e"),
    ],
)
def test_a_poisson_fit(effect, evidence, first, second_label):
    i = np.arange(72)
    frame = pd.DataFrame({"r": (i % 6).astype(str), "t": i // 6, "y": (3 + 2 * np.sin(i * i) + i % 6).round()})
    frame = frame.assign(a=np.sin(i), b=np.sin(2 * i), c=np.cos(3 * i))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lacks a main effect")
        result = LGM("y", Poisson(), Fixed("1", prior_precision=1e-6) + effect).fit(frame, engine="laplace")
    assert_allclose([result.log_marginal_likelihood, result.mean[1]], [evidence, first], atol=1e-7, rtol=0)
    assert result.labels[:3][-1] == second_label
