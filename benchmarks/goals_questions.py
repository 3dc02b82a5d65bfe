"""The speed of a fit together with its summary and the tests of its terms."""

from typing import Any

import numpy as np
import pandas as pd
from goal import Goal, Verdict
from stopwatch import Peer
from workloads import LECTURES, lectures

import nestla


def tested(table: pd.DataFrame, formula: str) -> tuple[Any, pd.DataFrame]:
    model = nestla.fit(table, formula)
    model.summary()
    return model, model.anova(type=3)


def same_test(ours: tuple[Any, pd.DataFrame], answer: np.ndarray) -> Verdict:
    gap = np.abs(ours[1][["den_df", "statistic"]].to_numpy().ravel() / answer - 1).max()
    return f"F and its df within {gap:.2%}", gap <= 0.01


def pupils(rng: np.random.Generator) -> pd.DataFrame:
    """Return ten scores each of 100,000 pupils in 2,000 schools. `f` varies by school, and `h` within pupils."""
    pupil = np.arange(1_000_000) // 10
    school, h = pupil // 50, rng.integers(4, size=pupil.size)
    y = rng.normal(0.1 * h + rng.normal(size=100_000)[pupil] + rng.normal(0, 0.5, 2000)[school])
    f, h = (pd.Categorical.from_codes(codes, list("abcd")) for codes in (school % 4, h))
    return pd.DataFrame({"y": y, "f": f, "h": h, "pupil": pupil, "school": school})


def compared(table: pd.DataFrame) -> pd.DataFrame:
    model, _ = tested(table, "y ~ f*h + (1|school) + (1|pupil)")
    model.means("f", by="h")
    return model.comparisons("f", by="h")


GOALS = {
    "insteval_tests": Goal(
        lectures,
        lambda table: tested(table, LECTURES),
        25,
        Peer(f"{{m <- lmerTest::lmer({LECTURES}, d); summary(m); anova(m)}}", "m[c('DenDF', 'F value')]"),
        same_test,
        ("s", "d", "dept"),
    ),
    "million_means": Goal(pupils, compared, 2),
}
