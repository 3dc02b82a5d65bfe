"""An error suggests only another spelling of the same thing, never another model."""

import pytest

import nestla
from nestla.errors import suggestion

TABLE = {"y": [1, 2, 4], "x": [1, 2, 3], "height": [3, 1, 2]}
OTHER_FUNCTIONS = "strata frailty rcs lo t2 mo me cs ma ar ar2 rw3 rw2d bym car sinh cosh acos asinh atan2 lag log1m"
OTHER_FAMILIES = (
    "quasi genpoisson gammals nbinomial2 nbinom2 zero-inflated-binomial zero-inflated-beta hurdle-beta hurdle-binomial "
    "truncated-poisson logistic exgaussian loglogistic gpd inverse-gamma"
)


def message(formula, **options):
    with pytest.raises(nestla.NestlaError) as caught:
        nestla.fit(TABLE, formula, **options)
    return str(caught.value)


def test_another_model_is_never_suggested():
    messages = [message(f"y ~ {function}(x)") for function in OTHER_FUNCTIONS.split()]
    messages += [message("y ~ x", family=family) for family in OTHER_FAMILIES.split()]
    messages += [message("y ~ x", link=link) for link in ("loglog", "cauchit", "logc", "sqrt", "robit")]
    messages += [message("y ~ weight"), message("y ~ x2"), message("y ~ s(x, sp=1)")]
    assert not [text for text in messages if "Did you mean" in text]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("guassian", "gaussian"), ("binomal", "binomial"), ("bernouli", "bernoulli"), ("Student_T", "student-t"),
     ("tweedy", None), ("ofset", "offset"), ("weight", "weights"), ("heights", "height"), ("annee", "année"),
     ("body mass", "BodyMass"), ("zero-inflated-poison", "zero-inflated-poisson"), ("seasonel", "seasonal")],
)  # fmt: skip
def test_a_misspelling_is_recognised(typed, meant):
    expected = f"Did you mean '{meant}'?" if meant else "The choices are 'other', 'tweedie'."
    assert suggestion(typed, ["other", meant or "tweedie"]) == expected
