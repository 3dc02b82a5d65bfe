from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import simulated

import nestla
from nestla.data.table import Table
from nestla.formula.expressions import checked, evaluate
from nestla.formula.parser import parse

DATA = simulated(rows=60, groups=6)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y + x", "needs a response"),
        ("y ~ s(x", "Expected '\\)'"),
        ("y ~ x z", "Expected an operator"),
        ("y ~ x +", "Expected a column"),
        ("y ~ tee(x, z)", "Did you mean 'te'"),
        ("y ~ s(x, kk=3)", "no option 'kk'. Did you mean 'k'"),
        ("y ~ s(x, k=5, knots=3)", "not both"),
        ("y ~ s(x, k=2.5)", "whole number"),
        ("y ~ s(x, k=1e9)", "whole number"),
        ("y ~ s(x, period=3)", "needs periodic=true"),
        ("y ~ te(x, z, k=[3, 4, 5])", "one for each of the 2"),
        ("y ~ s(x):f", "by="),
        ("y ~ log(s(x))", "term of its own"),
        ("y ~ 1|g", "needs brackets"),
        ("y ~ x^2", "Write I"),
        ("y ~ x - nothing", "'nothing' is not among the terms"),
        ("y ~ x*z - x:w", "'x:w' is not among the terms"),
        ("y ~ x + (z - x|g)", "'x' is not among the terms"),
        ("y ~ x + offset(z) - offset(z)", r"offset\(-x\)"),
        ("y ~ x - (1 + offset(z))", r"offset\(-x\)"),
        ("y ~ x + y", "from the response"),
        ("log(y) ~ x + s(y)", "from the response"),
        ("y ~ x + (0 + y|g)", "from the response"),
        ("I(y - z) ~ x:I(y - z)", "from the response"),
        ("cbind(k, n - k) ~ k", "from the response"),
        ("y ~ diag(x)", "one random effect"),
        ("y ~ link(type=logti)", "Expected one of"),
        ("y ~ __import__('os').getcwd()", "cannot stand"),
        ("y ~ x.__class__", "cannot stand"),
        ("y ~ I(open('secret'))", "'open' cannot be used"),
        ("y ~ np.load(x)", "'np.load' cannot be used"),
        ("y ~ x.sum()", "'x.sum' cannot be used"),
        ("y ~ I(x[0])", "Expected"),
        ("y ~ s(x, k=eval('3'))", "'eval' cannot be used"),
        ("exec('1') ~ x", "'exec' cannot be used"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "nested"),
        ("y ~ I(" + "x*" * 500 + "x)", "nested"),
        ("y ~ " + "*".join(f"x{i}" for i in range(30)), "expand to"),
        ("y ~ x" + " " * 200_000, "characters"),
        ("y ~ s(x, k=3 < 4)", "whole number"),
        ("y ~ I((lambda: 1)())", "Expected"),
        ("y ~ I(np.e.conjugate())", "cannot be used"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_formula_is_refused_before_any_data_are_read(formula, message):
    with pytest.raises(nestla.FormulaError, match=message):
        nestla.fit(None, formula)


def test_an_error_points_at_its_place():
    with pytest.raises(nestla.FormulaError) as caught:
        nestla.fit(DATA, "y ~ x + s(z, bz='cc')")
    assert str(caught.value).splitlines()[1:] == ["  y ~ x + s(z, bz='cc')", "               ^"]


def test_columns_may_have_awkward_names():
    names = {"y": "yield", "x": "log", "z": "dose (mg)", "g": "Rel.Hum", "t": "pi", "f": "größe"}
    renamed = nestla.fit(DATA.rename(columns=names), "yield ~ log(log) + s(`dose (mg)`) + pi + größe + (1|Rel.Hum)")
    plain = nestla.fit(DATA, "y ~ log(x) + s(z) + t + f + (1|g)")
    assert renamed.log_marginal_likelihood == plain.log_marginal_likelihood


def test_expressions_work_in_every_place():
    computed = DATA.assign(
        a=(DATA.y > 0) * 1,
        b=np.sin(2 * np.pi * DATA.x),
        c=np.log(DATA.z),
        d=(DATA.f == "a") * DATA.x,
        e=DATA.z / 2 + DATA.w,
    )
    inline = nestla.fit(
        DATA, "y > 0 ~ s(sin(2*pi*x), k=5) + (0 + log(z)|g) + I((f == 'a') * x) + offset(z/2)", offset="w", link="logit"
    )
    expected = nestla.fit(computed, "a ~ s(b, k=5) + (0 + c|g) + d + offset(e)", link="logit")
    assert_allclose(inline.predict(DATA), expected.predict(computed))


def test_a_transformation_that_is_not_finite_names_its_row():
    with pytest.raises(nestla.DataContractError, match=r"'log\(x\)' has 1 other value \(first: -inf in row 4\)"):
        nestla.fit(DATA.assign(x=DATA.x.where(DATA.index != 4, 0)), "y ~ log(x)")


LEAVES = st.sampled_from(["x", "z", "f", "g", "t", "0", "1", "2", "0.5", "'a'", "true", "k=4", "by=f", "bs=re", "pi"])
CALLS = st.sampled_from(
    ["", "s", "te", "C", "I", "log", "poly", "scale", "offset", "rw1", "rw2", "ar1", "group", "link", "linear"]
)
FORMULAS = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds("{}({})".format, CALLS, inner)
        | st.builds(
            "{} {} {}".format,
            inner,
            st.sampled_from(["+", "+", "+", "-", "*", ":", "/", "|", "||", "**", ",", ",", "==", "<"]),
            inner,
        )
    ),
    max_leaves=6,
)


@pytest.mark.filterwarnings("ignore::nestla.NestlaWarning")
@settings(max_examples=600)
@given(FORMULAS | st.text("xyfgs()|+-*:~`'=,.1[]{} ", max_size=12))
def test_any_text_gives_a_model_or_one_of_our_errors(text):
    with suppress(nestla.NestlaError):
        model = nestla.fit(DATA, f"y ~ {text}")
        assert np.isfinite(model.predict(DATA, interval=0.9)).all(axis=None)
        assert np.isfinite(model.summary().reml_score)


@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ I(x * tau)", {}), ("y ~ log(tau)", {}), ("tau ~ x", {}), ("y ~ s(tau)", {}), ("y ~ x", {"offset": "tau"})],
)
def test_a_missing_column_is_never_taken_for_a_constant(formula, options):
    data = {"x": [1, 2, 3, 4], "y": [1, 3, 2, 5], "Tau": [4, 1, 2, 2]}
    with pytest.raises(nestla.DataContractError, match="Did you mean 'Tau'"):
        nestla.fit(data, formula, **options)
    del data["Tau"]
    assert nestla.fit(data, "y ~ I(x * tau)").predict(data)["mean"] == pytest.approx([1.1, 2.2, 3.3, 4.4])


COMPARED = pd.DataFrame(
    {
        "size": pd.Categorical(["small", "medium", "large"], ["small", "medium", "large"], ordered=True),
        "month": ["01", "02", "10"],
        "day": pd.date_range("2020-01-01", periods=3, tz="Europe/Paris"),
        "written": ["2020-01-01", "2020-01-02", "2020-01-03"],
        "f": ["a", "b", "c"],
        "x": [0, 2, 3],
    }
)


def compared(text):
    return evaluate(checked(parse(text)), Table.read(COMPARED, COMPARED.columns)).values.tolist()


@pytest.mark.parametrize(
    "text",
    ['size >= "medium"', '"small" < size', "month != 1", "month >= 2", 'day >= "2020-01-02"', 'written > "2020-01-01"',
     'f != "a"', 'x != "0"'],
)  # fmt: skip
def test_a_comparison_respects_the_kind_of_its_column(text):
    assert compared(text) == [False, True, True]


@pytest.mark.parametrize("text", ["1 < x < 3", 'f > "a"', "f == 1", 'x == "a"', 'size > "huge"'])
def test_a_comparison_that_would_mislead_is_refused(text):
    with pytest.raises(nestla.NestlaError):
        compared(text)


@pytest.mark.parametrize("formula", ["I(y - z) ~ z", "cbind(w, t) ~ log(w + t)", "I(pi * y) ~ sin(pi * x)"])
def test_a_response_may_share_a_column_with_a_covariate(formula):
    assert len(nestla.fit(DATA, formula).summary().fixed_effects) == 2


def test_a_declared_model_cannot_explain_its_response_by_itself():
    with pytest.raises(nestla.FormulaError, match="from the response"):
        nestla.LGM("y", nestla.Gaussian(1.0), nestla.Fixed("x + y"))


ARITHMETIC = st.recursive(
    st.sampled_from(["x", "z", "3"]),
    lambda inner: st.builds(
        "{} {} {}{}".format,
        inner,
        st.sampled_from(["*", "/", "%%", "%", "%/%", "//", "+", "-", "^"]),
        st.sampled_from(["", "-"]),
        inner | inner.map("({})".format),
    ),
    max_leaves=5,
)


@given(ARITHMETIC)
def test_the_name_of_an_expression_reads_back_as_that_expression(text):
    assert parse(parse(text).text) == parse(text)


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (np.float32([0.1, 0.2, 0.3]), "x != 0.1"),
        (2**53 + np.arange(3), f"x != {2**53}"),
        (2**53 + np.arange(3), f"'{2**53}' != x"),
        ([10**20 + step for step in range(3)], f"x != {10**20}"),
        (pd.period_range("2020Q1", periods=3, freq="Q"), "x >= '2020Q2'"),
        (pd.date_range("2020-01-01 08:00", periods=3, freq="h").time, "x > '08:00'"),
    ],
)
def test_a_comparison_with_a_literal_does_not_depend_on_storage(values, text):
    assert evaluate(checked(parse(text)), Table.read({"x": values}, ["x"])).values.tolist() == [False, True, True]
