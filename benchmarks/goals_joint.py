"""The speed goals of joint models."""

import numpy as np
import pandas as pd
from goal import Goal, summarised

import nestla


def cohort(rng: np.random.Generator, subjects: int = 5000) -> pd.DataFrame:
    """Return half-yearly visits until death or six years. The hazard follows each subject's level of the marker."""
    level, slope, treated = rng.normal(size=subjects), rng.normal(0, 0.2, subjects), rng.integers(2, size=subjects)
    life = (rng.exponential(size=subjects) / np.exp(-2 - 0.5 * treated + 0.8 * level)) ** (1 / 1.4)
    who, visit = np.nonzero(np.arange(12) / 2 < life[:, None])
    patients = pd.DataFrame({"treated": treated, "years": life.clip(max=6), "dead": (life < 6) * 1})
    visits = patients.iloc[who].reset_index(names="id").assign(t=visit / 2)
    marker = rng.normal(2 + 0.3 * visits.t + level[who], 0.5)
    return visits.assign(y=marker, drifting=marker + slope[who] * visits.t)


def marker_and_survival(visits: pd.DataFrame, marker: str, copied: str) -> nestla.JointModel:
    death = f"Surv(years, dead) ~ treated + {copied}"
    submodels = {
        "marker": nestla.Submodel(visits, marker),
        "death": nestla.Submodel(visits[visits.t == 0], death, survival_likelihood="weibull"),
    }
    return summarised(nestla.fit_joint(submodels))


GOALS = {
    "joint": Goal(cohort, lambda d: marker_and_survival(d, "y ~ t + (1|id)", "copy(marker, (1|id))"), 2),
    "joint_slopes": Goal(
        cohort, lambda d: marker_and_survival(d, "drifting ~ t + (1 + t|id)", "copy(marker, (1 + t|id))"), 2
    ),
}
