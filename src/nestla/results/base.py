"""This module holds the methods that results of the formula API and of the declarative API share."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import pandas as pd

from nestla.arguments import as_names, optional_module
from nestla.data.output import row_index
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.submodels import SubmodelFit
from nestla.errors import NestlaError, UnknownNameError, listing, plain_spelling, suggestion
from nestla.numerics.arrays import Floats
from nestla.numerics.marginals.base import LatentMarginals
from nestla.numerics.runtime.threads import running
from nestla.numerics.runtime.trace import Event
from nestla.results.checking.check import Check, check
from nestla.results.checking.correlation import suspected
from nestla.results.checking.criteria import ModelCriteria, model_criteria
from nestla.results.checking.residuals import residuals
from nestla.results.correlated.covariance import residual_covariance
from nestla.results.effects.averages import checked_readings
from nestla.results.effects.contrast import contrast
from nestla.results.effects.grid import Grid
from nestla.results.effects.terms import Band, as_frame, columns_read, effect_in_rows, effects_on, shown_components
from nestla.results.likelihood.maximum import keep_maximum
from nestla.results.likelihood.methods import LikelihoodMethods
from nestla.results.posterior.bootstrap import bootstrap
from nestla.results.posterior.samples import PosteriorSamples
from nestla.results.posterior.sampling import sample
from nestla.results.posterior.submodels import sample_joint
from nestla.results.prediction.given_rows import GivenRows, no_rows
from nestla.results.questions.methods import Questions
from nestla.results.questions.survival import SurvivalQuestions
from nestla.storage.archive import PathLike, write_archive
from nestla.storage.model import SavedModel
from nestla.terms.base import marked


class BaseResult(LikelihoodMethods, Questions, SurvivalQuestions):
    _fit: Fit
    _table: Table | None  # the columns that the fit read, unless it was loaded from a file
    _index: pd.Index | None

    @property
    def log_marginal_likelihood(self) -> float:
        """Return the log likelihood with the coefficients integrated out, and after integration the hyperparameters."""
        return self._fit.log_marginal_likelihood

    @property
    def trace(self) -> pd.DataFrame:
        """Return what the fit did, in order: each `step`, `restart`, `fit` of some terms, and `failure` it got past.

        The columns are `kind`, `message` and `log_marginal_likelihood`. The logger `nestla` gets the same events, with
        steps at the level DEBUG and the rest at INFO. There are several fits if a basis grew or a simpler model came
        first. The trace is saved with the model.
        """
        return pd.DataFrame(self._fit.trace, columns=Event._fields)

    @cached_property
    def criteria(self) -> ModelCriteria:
        """Return `dic` and `waic`, with `dic_effective_parameters` and `waic_effective_parameters`, and row checks.

        `cpo` is each row's density given the others, which is exact for a Gaussian, and `log_cpo_sum` the sum of its
        logs. `pit` is P(Y ≤ y) given the others, not randomised. Both are NaN where a row was not fitted, and a row
        with a frequency is left out one count at a time. `cpo_failures` has the rows that the others say next to
        nothing about, whose `cpo` means little.

        After integration, DIC's deviance at the posterior mean is averaged over the hyperparameters.

        Where an effect nearly passes through its rows, WAIC is unstable, so prefer `log_cpo_sum`. Without integration
        all of these are conditional on the estimated hyperparameters, so choose between models with `nestla.compare`.
        """
        return model_criteria(self._fit, self._fit.problem)

    def hyperparameter_marginals(self) -> Mapping[str, LatentMarginals]:
        """Return a one-element marginal of each hyperparameter, on its own scale. It is empty without integration."""
        return MappingProxyType(self._fit.hyperparameter_marginals())

    def sample(
        self,
        data: Any,
        *,
        samples: int | None = None,
        warmup: int | None = None,
        chains: int | None = None,
        target_accept: float | None = None,
        seed: int | None = None,
        method: str = "auto",
        hyperparameters: str | None = None,
        prior_only: bool = False,
        threads: int | None = None,
    ) -> PosteriorSamples:
        """Draw the coefficients from their posterior.

        Args:
            data: The training table. Other rows are sampled as given, with the fitted bases and levels.
            samples: Kept draws per chain. For p coefficients the default is 150p(1 + 2√p), from 500 to 10,000. It is
                lowered to keep the draws under 512 MiB and rows times draws under 10⁹, and is at most 2,000 from the
                prior or under a shrinkage prior.
            warmup: Discarded iterations per chain; by default as many as `samples`. Only the step size adapts, so
                100 is usually enough.
            chains: 2 for up to 50 coefficients, and otherwise 4.
            target_accept: The acceptance rate that the step size aims for; 0.8 by default. Raise it if draws diverge.
                Where precise data meet a sharp bend in a shaped smooth, it needs 0.99, and a kink under `convex` or
                `concave` needs thousands of draws too. Under separation with only the vague prior, trajectories hit a
                wall and count as divergent: the draws are right, but mix slowly.
            seed: 42 by default. Equal arguments give equal draws, at any number of threads. Other models and
                other data get independent ones.
            method: "nuts" is exact, and "laplace" draws from the normal approximation.
                "auto" is NUTS, except for the location-scale, latent, transformation-normal and Bernoulli
                marginal-slope classes with fixed hyperparameters and no shrinkage prior.
            hyperparameters: "fixed" holds them at their estimates, and "integrate" draws them too: exactly, at the
                cost of a factorisation for each iteration, or with "laplace" from the integrated approximation.
                The default follows the fit. An estimated Weibull shape is always drawn.
            prior_only: Whether to draw from the prior instead, which must not be flat. The hyperparameters are then
                drawn too, unless they are "fixed".
            threads: The most cores to use.
        """
        settings: dict[str, Any] = {
            "samples": samples,
            "warmup": warmup,
            "chains": chains,
            "target_accept": target_accept,
            "seed": seed,
        }
        options = method, hyperparameters, threads, prior_only
        if isinstance(fit := self._fit, SubmodelFit):
            return sample_joint(fit.joint, {fit.name: data}, *options, **settings)._submodels[fit.name]
        return sample(fit, data, *options, **settings)

    def bootstrap(
        self, statistic: Callable[[Self], Any], n: int = 1000, seed: int | None = None, *, data: Any = None
    ) -> Floats:
        """Return `statistic(refit)` for each of `n` parametric resamples, along the first axis of an array.

        A resample has new random effects and new responses, with all else at its estimate, as in lme4's `bootMer`. One
        that cannot be fitted gives NaN. `data` is the training table of a loaded model.

        Series and maps are drawn afresh too, and smooths stay at their estimates. Censored responses, frequencies and
        joint models are refused.
        """
        fit, rows = self._fit, self._training_rows(data, "a bootstrap")
        table = self._table if rows.are_held else fit.read(data, fit.record.column_names)
        assert table is not None
        with running(fit.threads):
            return bootstrap(fit, table, rows, partial(self._refitted, rows.index), statistic, n, seed)

    def _refitted(self, index: pd.Index, fit: Fit, table: Table) -> Self:
        """Return the result of the same model on other responses."""
        raise NotImplementedError

    def term_effects(
        self,
        term: str,
        *,
        at: Any = None,
        level: float = 0.95,
        simultaneous: bool = False,
        horizon: int | None = None,
        data: Any = None,
    ) -> pd.DataFrame:
        """Return a term's part in its predictor, as `plot` draws it: `estimate`, `std_error`, `ci_lower`, `ci_upper`.

        The table begins with the term's covariates, and that of a series also has `forecast`. The error is that of the
        term alone, so the band of a nearly straight smooth narrows where it crosses zero.

        Args:
            term: Its text in the formula, or its name.
            at: A table of the term's columns, for a result in each row. By default there is a grid that suits the term.
                Over all terms, the results add up to `eta` without its offset.
            level: The probability within the limits.
            simultaneous: Whether the limits hold the whole term with that probability, and not each point. They come
                from 4,000 draws.
            horizon: How many steps a series is forecast; by default a tenth of its length, and at most 200.
            data: The training table, from which a loaded model learns the range of a field or a linear term.
        """
        fit, band, rows = self._fit, Band(level, simultaneous), self._any_rows(data)
        with running(fit.threads):
            components = shown_components(fit, rows, horizon, names := self._named(term))
            if len(components) > 1:
                raise UnknownNameError(f"'{term}' is several terms. Ask for one of {listing(names)}.")
            if at is None:
                return as_frame(fit, *effects_on(fit, [(components[0], Grid.of(components[0].view, rows))], rows, band))
            table = fit.read(at, columns_read(fit, components[0]))
            return effect_in_rows(fit, components[0], table, row_index(at, len(table)), band)

    def plot(
        self,
        terms: Iterable[str] | str | None = None,
        *,
        level: float = 0.95,
        simultaneous: bool = False,
        horizon: int | None = None,
        geometry: Any = None,
        at: Any = None,
        data: Any = None,
    ) -> Any:
        """Return a Matplotlib figure with a panel for each term, or for those named. Options are as in `term_effects`.

        - A smooth of one covariate, or a field along a line, is a curve with its band and a rug. Up to six levels of
          `by=` get a colour each. More are thin lines, of which 60 are drawn.
        - A smooth of several covariates, or a field in the plane, is a surface that is blank where no row is near. Each
          further covariate is cut at three values, up to six panels.
        - Random effects and effects of areas have a caterpillar plot, which past 25 levels shows their ranks.
        - A series has a dashed forecast of `horizon` steps.
        - A factor shows its levels, with the reference at zero. A parametric term in one numeric column is a curve,
          measured from its value at the column's median, and any other shows its coefficients.
        - A flexible link is drawn beside the plain one.

        `geometry` draws effects of areas as maps, with up to six maps for areas in time. It maps each area to its
        outline, which is a list of points, a list of rings, or a GeoJSON or Shapely shape. It can also be a
        GeoDataFrame indexed by area, or a GeoJSON FeatureCollection with the areas as ids.

        A survival model begins with its standardised curves: the average curve of up to 1,000 training rows, with all
        of them put in each level of the first factor that has at most six. `at` draws the curves of up to 20 rows of a
        table instead, named by its index.

        A loaded model needs its training table as `data` for a rug, a Matérn field, standardised survival or a learned
        link, and to show a slope as a line.
        """
        pyplot = optional_module("matplotlib.pyplot", "plot")
        from nestla.results.plots.style import figure_of
        from nestla.results.plots.survival import row_curves
        from nestla.results.plots.terms import term_panels
        from nestla.results.plots.whole import whole_panels

        fit, band, rows = self._fit, Band(level, simultaneous), self._any_rows(data)
        with running(fit.threads):
            names, panels = self._all_named(terms, "terms"), []
            if at is not None:
                table = fit.read(at, fit.covariate_names)
                panels = [row_curves(fit, table, row_index(at, len(table)), rows, band)]
            components = shown_components(fit, rows, horizon, names) if names or not panels else []
            panels = panels if names or panels else whole_panels(fit, rows, band)
            return figure_of(pyplot.figure, panels + term_panels(fit, components, rows, band, geometry))

    def plot_map(
        self,
        table: Any,
        geometry: Any = None,
        show: Iterable[str] | str = "mean",
        *,
        exceed: float | None = None,
        level: float = 0.95,
        exclude: Iterable[str] | str = (),
    ) -> Any:
        """Return a Matplotlib figure with a map of the predictions for a table, which has a row for each area or place.

        Args:
            table: The covariates of each area, or of some places such as the points of a grid.
            geometry: The areas' outlines, as in `plot`. A map of places is cut to any shape that is given here.
            show: A column of `predict` for each panel: "mean", "eta", "effective_se" (or "se"), "mean_lower",
                "mean_upper" or "p_exceed".
            exceed: The number that the mean exceeds with the probability "p_exceed".
            level: The probability within the limits.
            exclude: Terms to leave out, as in `predict`.
        """
        pyplot = optional_module("matplotlib.pyplot", "plot")
        from nestla.results.plots.maps import map_panels
        from nestla.results.plots.style import figure_of

        with running(self._fit.threads):
            panels = map_panels(self._fit, self._all_named(exclude, "exclude"), table, geometry, show, level, exceed)
            return figure_of(pyplot.figure, panels)

    def residuals(self, kind: str = "quantile", *, data: Any = None, seed: int | None = None) -> pd.Series:
        """Return a residual for each row of the training table, or of `data`. Rows that cannot be fitted have NaN.

        "quantile" residuals are standard normal if the model is right, whatever its family: each response is ranked in
        the distribution that the other rows predict for it, at random among ties. So an effect for each row does not
        shrink its residual, and in a linear model they are R's `rstandard`. A row that no others can predict has NaN,
        and new rows are ranked in their predictions. An integrated fit uses the peak of its hyperparameters.

        The other kinds are "deviance", "response", and "pearson" where the family has a variance function. A survival
        model has "martingale" and "deviance" in their place, and a transformation-normal model has none.

        A censored row's rank is drawn from beyond its time, and a late entry is conditioned on. With `correlation=` the
        residuals are whitened.
        """
        with running(self._fit.threads):
            return residuals(self._fit, self._rows(data, "a residual"), kind, seed)

    def residual_covariance(self, data: Any = None) -> pd.DataFrame:
        """Return the covariance of one subject's residuals, labelled by visit, for a model with `correlation=`.

        With `data` it is that of those rows, at their own weights and sigmas. After integration it is a posterior mean.
        """
        with running(self._fit.threads):
            return residual_covariance(self._fit, data)

    def check(
        self, *, data: Any = None, seed: int | None = None, time: str | None = None, coordinates: Iterable[str] = ()
    ) -> Check:
        """Test the residuals, their correlation, the dispersion and the size of each basis, and say what to try next.

        Print the result, or call its `plot()`. `data` is the training table of a loaded model, or new rows. `time` and
        a pair of `coordinates` name columns along which to look for correlation. If the model does not read them, they
        must be in `data`.

        It reads the quantile residuals of up to 20,000 rows. A line is marked `!` if its p-value is below 0.002 and its
        statistic is above the limit in brackets. Any other p-value below 0.01 is mentioned, without advice.

        - Overdispersion is Pearson's χ² over the residual degrees of freedom, for counts and trials with no dispersion
          of their own (1.1).
        - Zeros are the number of zero counts over that expected (1.1), and outliers the same for residuals beyond ±3
          (2).
        - The distance from normal is how far the density of the residuals' probabilities is from flat, by Neyman's
          smooth test (0.08).
        - Trend and spread are the shares of the variance of the residuals, and of their sizes, that follow the
          predictor (0.002).
        - Serial correlation is the lag-one correlation, beyond what shuffling each group gives (0.05). It is tested
          within each grouping, along a column that looks like a time, or else, but not for survival, in the table's
          order. A column looks like a time if it has no ties within a group, and is a date, the index of a series, or
          evenly spaced. Only positive correlation is sought.
        - Spatial correlation is Moran's I, over a graph's links or each site's four nearest (0.05). It is tested for
          each graph, each surface or field, and covariates named as `lon` and `lat` are.
        - An effect that changes with time has the score test of Grambsch and Therneau (1994), with the events in 20
          periods. The statistic is the χ² beyond its degrees of freedom, for each event (0.002). In a class whose
          hazards are not proportional, it is a drift beyond the model's own. `GLOBAL` tests all terms together.
        - The pattern left by a smooth or line is the share of the residuals' variance that lies between small cells of
          its covariates (0.2%).
        """
        with running(self._fit.threads):
            rows = self._rows(data, "a check")
            return check(self._fit, rows, seed, *suspected(self._fit, rows.table, data, time, coordinates))

    def contrast(
        self,
        new_a: Any,
        new_b: Any,
        *,
        kind: str = "difference",
        level: float = 0.95,
        weights: str | None = None,
        times: Any = None,
        restricted_mean: Any = None,
        exclude: Iterable[str] | str = (),
    ) -> pd.DataFrame:
        """Compare the average predicted mean of `new_a` with that of `new_b`, and give an interval.

        The table has `mean_a`, `mean_b`, their `estimate`, and its `std_error`, `ci_lower` and `ci_upper`. An ordinal
        model has a row for each level's probability, and a transformation-normal model averages its medians. The
        averages include any offset, and are taken as jointly normal on the scale of the link, by the delta method.

        A new group or time that both tables share has one effect in both. If the tables are equally long, a row with a
        missing value leaves both. Under a curved link, an average over many groups also allows for how far their
        effects spread beyond the shrunken estimates, so it can exceed the average of `predict`'s `mean`. Rows that
        share one group get just that average.

        Args:
            new_a: A table, such as the training one with every row treated.
            new_b: Another, such as the same with no row treated.
            kind: "difference" is a - b, and "ratio" is a / b.
            level: The probability within the limits.
            weights: A column that weighs the averages; by default the model's `frequencies`, where a table has them.
            times: Those at which a survival model compares the average chances of surviving.
            restricted_mean: In place of `times`, those up to which it compares the average times lived.
            exclude: Terms to leave out, as in `predict`.
        """
        with running(self._fit.threads):
            readings = checked_readings(self._fit, times, restricted_mean)
            return contrast(self._without(exclude), new_a, new_b, kind, level, weights, readings)

    def save(self, path: PathLike) -> Path:
        """Write an `.npz` file that `nestla.load` opens, and return its path. It holds none of the rows.

        The file appears whole or not at all, and a failed write leaves the old one as it was. A prior of your own class
        is saved only as its description.
        """
        self._keep_row_statistics()
        keep_maximum(self._fit)
        return write_archive(path, "model", self._saved)

    def _keep_row_statistics(self) -> None:
        """Compute any R² and concordance before the fit is saved, since they need the rows."""
        with suppress(NestlaError):
            self.explained()
        with suppress(NestlaError):
            _ = self.concordance

    @property
    def _saved(self) -> SavedModel:
        return SavedModel(self._fit)

    @property
    def _columns(self) -> dict[str, bool]:
        """Map each column that the model was fitted to, to whether it holds labels."""
        predictors = self._fit.structure.description.predictors
        return marked(self._fit.record.column_names, (term for predictor in predictors for term in predictor.terms))

    @property
    def _title(self) -> str:
        structure = self._fit.structure
        return f"{structure.description.response.text} ~ {' + '.join(p.block.name for p in structure.blocks)}"

    @property
    def _spellings(self) -> dict[str, list[str]]:
        """Map other spellings of terms to the names of their components."""
        return {}

    def _named(self, text: str) -> list[str]:
        """Return the names of the components that a term's text or short name stands for."""
        components = (
            name for predictor in self._fit.structure.description.predictors for name in predictor.components()
        )
        known = {name: [name] for name in components} | self._spellings
        for spelling, names in known.items():
            if plain_spelling(spelling) == plain_spelling(text):
                return names
        raise UnknownNameError(f"The model has no term '{text}'. {suggestion(text, known)}")

    def _all_named(self, texts: Iterable[str] | str | None, what: str) -> list[str]:
        return [name for text in as_names(texts, what) for name in self._named(text)]

    def _without(self, exclude: Iterable[str] | str) -> Fit:
        return self._fit.without(self._all_named(exclude, "exclude"))

    def _icc(self, data: Any) -> dict[str, float]:
        return self.explained(data).icc

    def _rows(self, data: Any, purpose: str) -> GivenRows:
        if data is not None:
            return GivenRows.read(self._fit, data)
        if self._table is None:
            raise no_rows(purpose)
        return GivenRows.held_by(self._fit, self._table, self._index)

    def _any_rows(self, data: Any) -> Table | None:
        return None if data is None and self._table is None else self._rows(data, "").table
