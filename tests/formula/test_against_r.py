"""A formula means what it does in R, or is refused, or is listed in docs/coming-from.md as different on purpose.

`r_answers.R` generated the formulas and recorded what `model.matrix`, `lmer` and `gam` made of them.
"""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nestla

pytestmark = pytest.mark.filterwarnings("ignore::nestla.NestlaWarning")

ANSWERS = json.loads(Path(__file__).with_name("r_answers.json").read_text())
TABLE = pd.DataFrame(ANSWERS["table"]).astype({"o": pd.CategoricalDtype(["lo", "mid", "top"], ordered=True)})
MANUAL = (Path(__file__).parents[2] / "docs" / "coming-from.md").read_text("utf-8")
REFUSALS = (
    "intercept cannot be part|is not a power|cannot be removed|cannot be part of an interaction|from the response"
    "|A dot does not|needs finite numbers|disagree on what"
)


def fitted(formula):
    """Return the model, or None if the formula is refused for one of the reasons that the manual gives."""
    try:
        return nestla.fit(TABLE, formula, family="gaussian")
    except nestla.NestlaError as error:
        assert re.search(REFUSALS, str(error)), formula
        return None


def is_listed(formula):
    return f"`{formula}`".replace("|", r"\|") in MANUAL


def test_fixed_effects_span_what_they_do_in_r():
    accepted = [(case, model) for case in ANSWERS["model.matrix"] if (model := fitted(case["formula"]))]
    assert len(accepted) > 400
    for case, model in accepted:
        summary, formula = model.summary(), case["formula"]
        estimates = {row["name"]: row["estimate"] for row in summary.fixed_effects}
        assert ("Intercept" in estimates) == case["has_intercept"], formula
        assert round(summary.edf_total) == case["whole_rank"], formula
        assert_allclose(model.predict(TABLE[:4])["mean"], case["fitted"], atol=1e-3, err_msg=formula)
        if case["rank"] < case["whole_rank"]:
            assert is_listed("y ~ f:x + f:e")
        elif case["coefficients"]:
            assert_allclose(np.sort([*estimates.values()]), case["coefficients"], 1e-2, 1e-3, err_msg=formula)


@pytest.mark.parametrize("case", ANSWERS["lme4"], ids=lambda case: case["formula"])
def test_random_effects_are_those_of_lme4(case):
    if model := fitted(case["formula"]):
        summary = model.summary()
        fixed = len(summary.fixed_effects)
        sizes = fixed, len(summary.coefficients) - fixed, len(model.hyperparameters) - 1
        assert (sizes == (case["fixed"], case["random"], case["variances"])) != is_listed(case["formula"])
        if not is_listed(case["formula"]):
            assert_allclose(model.predict(TABLE[:4])["mean"], case["fitted"], atol=2e-3)
    else:
        assert "||" in case["formula"] or "*" in case["formula"]


@pytest.mark.parametrize("case", ANSWERS["mgcv"], ids=lambda case: case["formula"])
def test_smooths_are_those_of_mgcv(case):
    model = fitted(re.sub(r"k=\d", r"\g<0>, double_penalty=false", case["formula"]))
    summary = model.summary()
    assert len(summary.smooth_terms) == case["curves"]
    if case["formula"] == "y ~ s(x, bs='cr', k=5, by=f)":
        assert is_listed("y ~ s(x, by=f)") and len(summary.fixed_effects) == case["fixed"] + 2
    else:
        assert (len(summary.fixed_effects), len(summary.coefficients)) == (case["fixed"], case["coefficients"])
        if "x, z" in case["formula"]:
            assert is_listed("te(x, z)")
        else:
            assert_allclose(model.predict(TABLE[:4])["mean"], case["fitted"], atol=0.01)
