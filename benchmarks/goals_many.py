"""The goals of one design with many responses, beside refits by mixedlm-rs."""

from functools import partial

import numpy as np
import pandas as pd
from goal import Goal, Verdict
from run import MOST_STANDARD_ERRORS
from stopwatch import Peer

import nestla

RESPONSES = [f"y{j}" for j in range(2_000)]
_STRIDE = 8  # between the responses whose answers are compared. More answers would fill the peer's pipe.
_REFITS = """[
    (fit.fe_params[2], fit.bse_fe[2])
    for x in [numpy.column_stack([numpy.ones(len(d)), d.day, d.arm])]
    for design in [mixedlm_rs.MixedLM(d.y0.to_numpy(), x, d.subject.to_numpy(), x[:, :{effects}])]
    for fit in (design.with_endog(y).fit(method="rust") for y in d.filter(like="y").drop(columns="day").to_numpy().T)
]"""


def visits(rng: np.random.Generator, with_slopes: bool, subjects: int = 40, days: int = 5) -> pd.DataFrame:
    """The responses' variances differ, as those of genes do, unless there are slopes, as in a bootstrap."""
    subject, day = np.divmod(np.arange(subjects * days), days)
    z, noise = rng.normal(size=(2, subjects, len(RESPONSES)))[:, subject], rng.normal(size=(day.size, len(RESPONSES)))
    intercepts = z[0] * (1 if with_slopes else rng.lognormal(-0.4, 0.6, len(RESPONSES)))
    slopes = 0.1 + 0.4 * (0.2 * z[0] + np.sqrt(1 - 0.2**2) * z[1]) * with_slopes
    y = 0.3 * (subject % 2)[:, None] + intercepts + slopes * day[:, None] + noise
    return pd.DataFrame(y.round(6), columns=RESPONSES).assign(subject=subject, day=day, arm=subject % 2)


def same_arm_effects(table: pd.DataFrame, answer: np.ndarray) -> Verdict:
    ours, (estimates, errors) = table[table.name == "arm"][::_STRIDE], answer.reshape(-1, 2).T
    gap, ratio = np.abs((ours.estimate - estimates) / errors).max(), np.abs(ours.std_error / errors - 1).max()
    return f"effects within {gap:.3f} se, errors within {ratio:.1%}", gap <= MOST_STANDARD_ERRORS


def _goal(effects: str, with_slopes: bool) -> Goal:
    return Goal(
        partial(visits, with_slopes=with_slopes),
        lambda table: nestla.fit_many(table, f"~ day + arm + ({effects}|subject)", RESPONSES),
        2,
        Peer(_REFITS.format(effects=1 + with_slopes), f"m[::{_STRIDE}]", "mixedlm_rs"),
        same_arm_effects,
    )


GOALS = {"many": _goal("1", False), "many_slopes": _goal("day", True)}
