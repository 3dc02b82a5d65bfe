"""The residuals of a Cox model, which set each row against the others in its risk sets."""

import numpy as np
from scipy.special import ndtri

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, approximate_draws
from nestla.engines.likelihoods.episodes import Episodes
from nestla.families.curves import FollowUp, event_residuals
from nestla.model.response import observe
from nestla.model.structure import offsets
from nestla.numerics.arrays import Floats


class Cohort:
    """Some rows as a cohort of their own, whose baseline is estimated from them at the fit's coefficients."""

    def __init__(self, fit: Fit, table: Table) -> None:
        structure, rows = fit.structure, observe(fit.structure.description, table)
        # A check repeats a row in proportion to its frequency.
        rows = rows._replace(frequency=rows.frequency / np.bincount(table.positions)[table.positions])
        follow_up = fit.family.dependence_in(rows, table)
        assert isinstance(follow_up, FollowUp)
        design, offset = structure.project(table, fit.theta)[0], offsets(structure.description, table)[0]
        self._fit, self.rows, self.episodes = fit, rows, Episodes(structure, follow_up, [design], offset)
        self.risks = self.episodes.at(self._predictor(fit.x))

    def _predictor(self, x: Floats) -> Floats:
        return self.episodes.predictor(self._fit.structure.columns.to_raw(x))

    def residuals(self) -> dict[str, Floats]:
        """Return the martingale and deviance residuals (n,), by name."""
        expected = self.episodes.by_row(self.risks.expected) / self.rows.frequency
        return event_residuals(np.asarray(self.rows.event), expected.clip(0))

    def quantile_residuals(self, rng: np.random.Generator) -> Floats:
        """Return the fields (5, n) of `QuantileResiduals`, with the predictor that they were drawn with.

        The times between events say nothing of who fails. So if each is drawn as exponential with the total risk as its
        rate, then a row's cumulative hazard is standard exponential, however small its stratum. Frailties are drawn
        from their posterior, since their estimates have been fitted to these very rows.
        """
        fit, episodes, x = self._fit, self.episodes, self._fit.x.copy()
        if random := [placed.coefficients for placed in fit.structure.blocks if placed.block.is_random]:
            drawn = approximate_draws(fit, 1, int(rng.integers(2**31)))[0][:, 0]
            x[np.r_[*random]] = drawn[np.r_[*random]]
        risks, sets = episodes.at(eta := self._predictor(x)), episodes.sets
        waits = sets.events * rng.exponential(size=sets.events.size)
        hazards = risks._replace(sets=sets.untied(episodes.events > 0, rng)).shared_out(waits)
        hazards = episodes.by_row(hazards) / self.rows.frequency
        hazards += rng.exponential(size=hazards.size) * (self.rows.event == 0)
        at_exit = np.zeros(hazards.size)
        at_exit[episodes.rows] = eta
        return np.array([at_exit, ndtri(-np.expm1(-hazards.clip(1e-16, 36))), at_exit, *np.zeros((2, hazards.size))])
