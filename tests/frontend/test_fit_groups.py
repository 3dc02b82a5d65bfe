import numpy as np
import polars
import pyarrow
import pytest
from spark_cases import assert_same, survey
from support import simulated

import nestla

DATA = survey(600)


def test_each_group_has_its_own_fit_error_and_warnings():
    data = DATA.assign(
        count=DATA["count"].mask(DATA.kind == "b", -1), x=DATA.x.mask(DATA.index == 3), odd=DATA.item % 2 == 1
    )
    found = nestla.fit_groups(data, "count ~ s(x)", by=["kind", "odd"], family="poisson", offset="u")
    assert found[["kind", "odd"]].values.tolist() == [[kind, odd] for kind in "abc" for odd in (False, True)]
    assert found.error.notna().tolist() == found.model.isna().tolist() == (found.kind == "b").tolist()
    assert found.error[2].startswith("DataContractError: Poisson needs")
    assert found.warnings.str.contains("1 row with a missing value in 'x'").sum() == 1
    own = data[(data.kind == "a") & data.odd]
    expected = nestla.fit(own, "count ~ s(x)", family="poisson", offset="u")
    assert_same(nestla.load(found.model[1]), expected, own)
    assert (found.n_rows[1], found.summary[1]) == (len(own), str(expected.summary()))


@pytest.mark.parametrize("convert", [pyarrow.table, polars.from_pandas, lambda data: data.to_dict("list")])
def test_the_result_is_the_same_kind_of_table_and_a_missing_key_is_a_group(convert):
    data = convert(DATA.assign(kind=DATA.kind.mask(DATA.kind == "a")))
    found = nestla.fit_groups(data, "level ~ x", by="kind")
    assert type(found) is type(data)
    assert np.asarray(found["n_rows"]).tolist() == [(DATA.kind == kind).sum() for kind in "bca"]
    assert nestla.load(np.asarray(found["model"])[2]).formula == "level ~ x"


def test_worker_processes_give_the_same_table(monkeypatch):
    alone = nestla.fit_groups(DATA, "level ~ x", by="week", threads=1)
    monkeypatch.setattr("nestla.frontend.fit_groups._SECONDS_TO_START_WORKERS", 0)
    assert nestla.fit_groups(DATA, "level ~ x", by="week").drop(columns="model").equals(alone.drop(columns="model"))


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("level ~ s(xx)", {}, "no column 'xx'"),
        ("level ~ x +", {}, "level ~ x"),
        ("level ~ x", {"family": "poison"}, "Did you mean 'poisson'"),
        ("level ~ x", {"famly": "poisson"}, "Did you mean 'family'"),
        ("level ~ x", {"by": "knd"}, "Did you mean 'kind'"),
        ("level ~ x", {"by": []}, "by"),
        ("level ~ x", {"by": "model"}, "its own column"),
    ],
)
def test_a_mistake_that_all_groups_share_is_raised(formula, options, words):
    with pytest.raises(nestla.NestlaError, match=words):
        nestla.fit_groups(DATA.assign(model=1), formula, **{"by": "kind"} | options)


def test_no_rows_give_no_groups():
    assert nestla.fit_groups(DATA[:0], "level ~ x", by="kind").empty


def test_groups_get_every_column_that_their_family_reads():
    data, family = simulated("gamma").assign(dead=np.arange(300) % 4 > 0), nestla.WeibullSurv("dead")
    found = nestla.fit_groups(data, "y ~ x", by="f", family=family)
    assert found.reml_score[0] == nestla.fit(data[data.f == "a"], "y ~ x", family=family).summary().reml_score
