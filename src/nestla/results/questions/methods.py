"""This module holds the methods by which every fitted model answers questions about its terms."""

import pandas as pd

from nestla.engines.fitting.fit import Fit
from nestla.numerics.runtime.threads import running
from nestla.results.questions.anova import anova
from nestla.results.questions.coefficients import coefficients


class Questions:
    _fit: Fit

    def coefficients(self, exponentiate: bool = False, *, level: float = 0.95) -> pd.DataFrame:
        """Return the fixed effects by name: `estimate`, `std_error`, `df`, `ci_lower`, `ci_upper` and `p_value`.

        `exponentiate` gives odds, rate or hazard ratios, whose standard errors are by the delta method.
        """
        with running(self._fit.threads):
            return coefficients(self._fit, exponentiate, level)

    def anova(self, type: int = 2) -> pd.DataFrame:
        """Return a Wald test of each whole term: `num_df`, `den_df`, `statistic` and `p_value`.

        Type 2 tests a term after all others but those that contain it. Type 3 tests it after all others, averaged
        equally over the levels of any factor that it interacts with, and where any such covariate is zero. Neither
        depends on the contrasts. The statistic is F, or χ² where `den_df` is infinite. A smooth has the summary's test.
        """
        with running(self._fit.threads):
            return anova(self._fit, type)
