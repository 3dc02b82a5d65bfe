"""The speed goals of dependent rows: repeated measures, autocorrelated errors and an animal model."""

import numpy as np
import pandas as pd
from goal import Goal, same_estimates, summarised
from scipy.signal import lfilter
from stopwatch import Peer

import nestla


def repeated(rng: np.random.Generator, subjects: int = 2_000, visits: int = 8) -> pd.DataFrame:
    """Return a trial in which 5% of the subjects drop out at each visit."""
    subject, visit = np.divmod(np.arange(subjects * visits), visits)
    lag, sd = np.abs(np.subtract.outer(np.arange(visits), np.arange(visits))), np.linspace(1, 2, visits)
    noise = rng.multivariate_normal(np.zeros(visits), (0.3 + 0.7 * 0.6**lag) * np.outer(sd, sd), subjects).ravel()
    base, arm = rng.normal(size=subjects)[subject], subject % 2
    y = 0.6 * base + 0.1 * visit + 0.05 * visit * arm + noise
    table = pd.DataFrame({"subject": subject, "visit": visit, "arm": arm, "base": base, "y": y})
    return table[visit < rng.geometric(0.05, subjects)[subject]]


def serial(rng: np.random.Generator, rows: int = 100_000, length: int = 100, rho: float = 0.6) -> pd.DataFrame:
    """Return many short series whose errors are AR(1)."""
    innovations = rng.normal(size=(rows // length, length))
    innovations[:, 1:] *= np.sqrt(1 - rho**2)
    (series, t), (x0, x1) = np.divmod(np.arange(rows), length), rng.uniform(size=(rows, 2)).T
    y = np.sin(2 * np.pi * x0) + 0.5 * x1 + lfilter([1], [1, -rho], innovations).ravel()
    return pd.DataFrame({"series": series, "t": t, "x0": x0, "x1": x1, "y": y})


def herd(rng: np.random.Generator, size: int = 10_000, generations: int = 10, sires: int = 100) -> pd.DataFrame:
    """Return generations of animals, each bred at random from a few sires and half of the one before as dams.

    The heritability is 0.4, but for inbreeding, which the breeding values ignore.
    """
    before = np.arange(size * (generations - 1)) // size * size
    sire, dam = before + rng.integers(sires, size=before.size), before + rng.integers(size // 2, size, before.size)
    values = rng.normal(0, np.sqrt(0.4), size * generations)
    for own in np.split(np.arange(before.size), generations - 1):
        values[size + own] = (values[sire[own]] + values[dam[own]]) / 2 + values[size + own] / np.sqrt(2)
    x, unknown = rng.normal(size=values.size), np.full(size, np.nan)
    parents = {"sire": np.append(unknown, sire), "dam": np.append(unknown, dam)}
    return pd.DataFrame(parents).assign(id=np.arange(x.size), x=x, y=0.5 * x + rng.normal(values, np.sqrt(0.6)))


def _beside_mmrm(ddf: str, method: str) -> Goal:
    formula = "y ~ base + arm * C(visit)"
    return Goal(
        repeated,
        lambda table: summarised(nestla.fit(table, formula, correlation="us(visit|subject)", ddf=ddf)),
        20,
        Peer(
            f"summary(mmrm::mmrm(y ~ base + arm * visit + us(visit | subject), d, method = '{method}'))",
            "coef(m)[2:3, 1]",
        ),
        same_estimates("base", "arm"),
        ("subject", "visit"),
    )


def _animal_model(table: pd.DataFrame) -> "nestla.Model":
    return summarised(nestla.fit(table, "y ~ x + related(id, precision=A)", matrices={"A": nestla.pedigree(table)}))


GOALS = {
    "repeated": _beside_mmrm("satterthwaite", "Satterthwaite"),
    "repeated_kenward_roger": _beside_mmrm("kenward-roger", "Kenward-Roger"),
    # bam does not estimate rho, so it is given the true one.
    "serial": Goal(
        serial,
        lambda table: summarised(nestla.fit(table, "y ~ x1 + s(x0, k=20)", correlation="ar1(t|series)")),
        2,
        Peer(
            "summary(bam(y ~ x1 + s(x0, k = 20, bs = 'cr'), data = d, rho = 0.6, AR.start = t == 0, discrete = TRUE))",
            "m$p.coeff[2]",
        ),
        same_estimates("x1"),
    ),
    "animals": Goal(herd, _animal_model, 10),
}
