"""This module holds the methods by which a fitted model, or its draws, answer questions about the model's terms."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd

from nestla.arguments import optional_module
from nestla.data.table import Table
from nestla.engines.fitting.fit import Explained, Fit
from nestla.numerics.runtime.threads import running
from nestla.results.effects.averages import checked_readings
from nestla.results.prediction.given_rows import GivenRows
from nestla.results.questions.anova import anova
from nestla.results.questions.average import Groups, average
from nestla.results.questions.coefficients import coefficients
from nestla.results.questions.estimands import FittedPosterior, Posterior
from nestla.results.questions.explained import explained
from nestla.results.questions.means import MarginalMeans
from nestla.results.questions.reference_grid import Variables
from nestla.results.summaries.summarise import ratio_name

Names = Iterable[str] | str | None


class MeansQuestions:
    """These are the questions about marginal means, which a fit and its draws both answer."""

    def _posterior(self) -> Posterior:
        raise NotImplementedError

    def _any_rows(self, data: Any) -> Table | None:
        raise NotImplementedError

    @contextmanager
    def _marginal(self, data: Any) -> Iterator[MarginalMeans]:
        posterior = self._posterior()
        with running(posterior.fit.threads):
            yield MarginalMeans(Variables(posterior.fit, self._any_rows(data), data is not None), posterior)

    def means(
        self,
        factor: Names = None,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        scale: str = "response",
        *,
        level: float = 0.95,
        data: Any = None,
    ) -> pd.DataFrame:
        """Return an estimate table of marginal means, with NaN for any that the data cannot determine.

        Other factors are weighted equally, numbers are at their means, and random effects are zero. The p-value is for
        zero on the scale of the link.

        Series and maps are zero too, and a number in an offset is at its mean. A number with two values, such as 0 and
        1, can be named as a factor is. A factor that is nested, by `a/b` or by its labels, is averaged over the levels
        that occur within each nest. A mean that needs an empty cell gets a warning.

        A zero-inflated mean includes the extra zeros, and an ordinal model gives the probability of each level. A
        survival or transformation model has only `scale="link"`.

        Args:
            factor: The name of a factor, or a list of them.
            by: Further factors, whose levels vary slowest.
            at: Values for some variables. A number gets a row for each value, and a factor keeps only those levels.
            scale: "response" transforms the averages by the inverse link, and "link" does not.
            level: The probability within the limits.
            data: The training table, which a loaded model needs for nested factors. Numbers take its means. A model
                that release 0.1.0 saved needs it for those too.
        """
        with self._marginal(data) as marginal:
            return marginal.means(factor, by, at, scale, level)

    def comparisons(
        self,
        factor: Names,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        control: Any = None,
        adjust: str = "auto",
        *,
        exponentiate: bool = False,
        slope: str | None = None,
        level: float = 0.95,
        data: Any = None,
    ) -> pd.DataFrame:
        """Return an estimate table of the differences between `means`, on the scale of the link.

        Each is a later level less an earlier one, labelled in `contrast`. Other arguments are those of `means`.

        A difference of two means that need empty cells is still given if the data determine it. An ordinal model
        compares its latent scale. The multivariate t integral is repeatable, and good to about 0.002.

        Args:
            control: A level from which every other is measured, in place of all pairs.
            adjust: How p-values and limits allow for the number of comparisons within each `by`, and at each number in
                `at`. "auto" is by the multivariate t, which is Tukey's or Dunnett's method. The others are "holm",
                whose limits are Bonferroni's, "bonferroni" and "none".
            exponentiate: Whether to give odds, rate or hazard ratios.
            slope: A covariate whose `slopes` are compared in place of the means.
        """
        with self._marginal(data) as marginal:
            return marginal.comparisons(factor, by, at, control, adjust, exponentiate, slope, level)

    def slopes(
        self,
        covariate: str,
        by: Names = None,
        at: Mapping[str, Any] | None = None,
        scale: str = "link",
        *,
        level: float = 0.95,
        data: Any = None,
    ) -> pd.DataFrame:
        """Return an estimate table of the derivative of the `means` in a covariate, which for a date is per day."""
        with self._marginal(data) as marginal:
            return marginal.slopes(covariate, by, at, scale, level)

    def plot_means(self, factor: Names = None, by: Names = None, *, scale: str = "response", **options: Any) -> Any:
        """Return a Matplotlib figure of the `means`: intervals, or curves along a number with many values in `at`."""
        fit, table = self._posterior().fit, self.means(factor, by, scale=scale, **options)
        response = f"Marginal mean of {fit.structure.description.response.text}"
        return _figure(table, response if scale == "response" else f"Marginal {fit.family.predictor_scale}", None)

    def plot_comparisons(self, factor: Names, by: Names = None, *, exponentiate: bool = False, **options: Any) -> Any:
        """Return a Matplotlib figure of the `comparisons`, with their adjusted intervals."""
        fit, table = self._posterior().fit, self.comparisons(factor, by, exponentiate=exponentiate, **options)
        compared = f"slope of {options['slope']}" if options.get("slope") else _on_link(fit)
        return _figure(table, ratio_name(fit, exponentiate) or f"Difference in {compared}", float(exponentiate))

    def plot_slopes(self, covariate: str, by: Names = None, *, scale: str = "link", **options: Any) -> Any:
        """Return a Matplotlib figure of the `slopes`."""
        fit, table = self._posterior().fit, self.slopes(covariate, by, scale=scale, **options)
        changed = _on_link(fit) if scale == "link" else fit.structure.description.response.text
        return _figure(table, f"Change in {changed} per unit of {covariate}", 0.0)


def _on_link(fit: Fit) -> str:
    scale = fit.family.predictor_scale
    return fit.structure.description.response.text if scale == "mean" else scale


def _figure(table: pd.DataFrame, meaning: str, reference: float | None) -> Any:
    pyplot = optional_module("matplotlib.pyplot", "plot")
    from nestla.results.plots.means import estimate_panels
    from nestla.results.plots.style import figure_of

    return figure_of(pyplot.figure, estimate_panels(table, meaning, reference))


class Questions(MeansQuestions):
    """These are the questions that a fit answers."""

    _fit: Fit

    def _posterior(self) -> Posterior:
        return FittedPosterior(self._fit)

    def _rows(self, data: Any, purpose: str) -> GivenRows:
        raise NotImplementedError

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

        Satterthwaite's degrees of freedom are pooled as in lmerTest. Empty cells take degrees of freedom from a test,
        with a warning, and one with none left is NaN. So is the test of a term that separation has sent to infinity.
        With sandwich errors the test is Hotelling's T², which is NaN if there are too few clusters for the term.
        """
        with running(self._fit.threads):
            return anova(self._fit, type)

    def average(
        self,
        table: Any,
        by: Names = None,
        weights: str | None = None,
        total: bool = False,
        *,
        times: Any = None,
        restricted_mean: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Return an estimate table of the expected response, averaged over a table's rows.

        The estimate is the posterior expectation, which allows for the spread of every uncertain effect, those of new
        groups included. For a binomial it is a probability.

        The limits take the average as normal on the scale of the link. Where a few new groups with a large variance
        dominate a total, take them from draws instead. A survival model makes no allowance for the spread of its fixed
        effects, and nor does a fit with separation.

        Args:
            table: The rows, such as the cells of a census.
            by: Columns of the table, with an average for each combination of their values.
            weights: A column that weighs the rows; by default the model's `frequencies`, if the table has them.
            total: Whether to give the weighted sum in place of the average.
            times: Those at which a survival model averages the chance of surviving.
            restricted_mean: In place of `times`, those up to which it averages the time lived.
            level: The probability within the limits.
        """
        with running(self._fit.threads):
            readings = checked_readings(self._fit, times, restricted_mean)
            return average(self._fit, Groups.read(self._fit, table, by, weights, total), readings, level)

    @property
    def r_squared(self) -> dict[str, float]:
        """Return the shares of the variance that are explained, on the scale of the link, and that of the `deviance`.

        `marginal` counts the fixed effects and smooths, and `conditional` the random effects too, as in Nakagawa's R².
        The share of the deviance is mgcv's.

        The residual variance is π²/3 for a logit, 1 for a probit and π²/6 for a complementary log-log, whatever the
        trials. Under a log link it is `log(1 + variance / mean²)` at the average mean. Survival models and the other
        classes with an index have none, and are refused. A fit on Spark needs its rows, in `explained`.
        """
        return self.explained().r_squared

    @property
    def icc(self) -> dict[str, float]:
        """Return each grouping's intraclass correlation: its share of the variance that the fixed effects leave.

        A random slope counts by its variance over the rows, and a `related` effect by its variance times the mean of
        its matrix's diagonal. In a Gaussian model `confint(icc=True)` gives profile limits.
        """
        return self.explained().icc

    def explained(self, data: Any = None) -> Explained:
        """Return the `r_squared` and the `icc` for some rows, by default the training rows if the fit has them."""
        fit = self._fit
        with running(fit.threads):
            if data is not None:
                return explained(fit, self._rows(data, "").table)
            found = fit.record.explained or explained(fit, self._rows(None, "explained()").table)
        fit.record = fit.record._replace(explained=found)
        return Explained(*map(dict, found))
