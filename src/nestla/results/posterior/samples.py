"""`PosteriorSamples` holds the draws of a model's coefficients, and summarises and predicts from them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from nestla.arguments import as_names, check_count, optional_module
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.mcmc.config import SamplingConfig
from nestla.errors import InferenceError, ModelValidationError, UnknownNameError, suggestion
from nestla.numerics.arrays import Floats, Ints, read_only
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import blas_threads, running
from nestla.results.estimates import from_draws, tails
from nestla.results.posterior.joint import BATCH_NUMBERS, JointDraws, Outcome, draws_for
from nestla.results.posterior.observed import groups_of_rows
from nestla.results.posterior.predictive import PosteriorPredictive, summarise_rows
from nestla.results.posterior.simulation import simulate
from nestla.results.prediction.given_rows import GivenRows
from nestla.results.prediction.predictors import warn_of_new_groups
from nestla.results.questions.drawn import DrawnQuestions
from nestla.results.questions.estimands import DrawnPosterior
from nestla.results.summaries.draws import summarise_draws
from nestla.results.summaries.summary import Summary
from nestla.storage.archive import PathLike, read_archive, write_archive
from nestla.storage.draws import SavedDraws

Joint = TypeVar("Joint", bound=JointDraws)

_IN_SUMMARY = (
    "method", "model_class", "family_kind", "n_draws", "n_coeffs", "rhat", "ess", "n_divergent", "converged",
    "pareto_k",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class PosteriorSamples(DrawnQuestions):
    """`samples` has a row per draw, chain after chain, and a column per coefficient.

    Index it for one column by a name, by a position as in "beta_2", or by a term of one column as in "beta_arm". Other
    keys select draws. `rhat` and `ess` are the largest rank-normalised split R-hat and the smallest bulk effective
    size, as ArviZ computes them, and cover any hyperparameters that were drawn. For Laplace draws, `pareto_k` is the
    tail shape of the importance ratios of the first 1,000, and a value above 0.7 gets a warning.
    """

    samples: Floats
    coefficient_names: tuple[str, ...]
    method: str
    model_class: str
    family_kind: str
    config: SamplingConfig
    rhat: float  # the largest of any coefficient
    ess: float  # the smallest bulk effective sample size
    n_divergent: int = 0
    pareto_k: float | None = None
    _statistics: Mapping[str, Any] = field(default_factory=dict)
    _hidden: Floats | None = None  # (draws, hidden) the coefficients that prediction needs but no label reports
    _fit: Fit | None = None
    _thetas: Floats | None = None  # (draws, m), if the hyperparameters were drawn too
    _stream_seed: int | None = None  # seeds the effects of new levels, in place of the user's seed

    def __post_init__(self) -> None:
        object.__setattr__(self, "samples", read_only(self.samples))

    @classmethod
    def of(cls, fit: Fit, samples: Floats, hidden: Floats, **run: Any) -> "PosteriorSamples":
        """Return a fit's `samples` (draws, labels) and `hidden` draws (draws, hidden), with the sampler's record."""
        names = tuple(name for placed in fit.structure.blocks for name in placed.block.coefficient_names())
        described: dict[str, Any] = {"model_class": fit.structure.response.model_class, "family_kind": fit.family.link}
        return cls(samples, names, _hidden=hidden, _fit=fit, **described, **run)

    def __repr__(self) -> str:
        return (
            f"PosteriorSamples(n_draws={self.n_draws}, n_coeffs={self.n_coeffs}, method={self.method!r}, "
            f"rhat={self.rhat:.4f}, ess={self.ess:.1f}, converged={self.converged})"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of `samples`, which is `(n_draws, n_coeffs)`."""
        return self.samples.shape

    @property
    def n_draws(self) -> int:
        """Return the number of draws, over all chains."""
        return self.shape[0]

    @property
    def n_coeffs(self) -> int:
        """Return the number of coefficients."""
        return self.shape[1]

    @property
    def is_exact(self) -> bool:
        """Return whether the draws come from NUTS or the prior, and not from the normal approximation."""
        return self.method != "laplace"

    @property
    def converged(self) -> bool:
        """Return whether R-hat is below 1.1, with at most 1% of the draws divergent."""
        return self.rhat < 1.1 and self.n_divergent <= 0.01 * self.n_draws

    @cached_property
    def hyperparameters(self) -> Mapping[str, Floats]:
        """Return the draws of each hyperparameter, on its natural scale. There are none if they were held fixed."""
        if self._thetas is None:
            return {}
        structure = self._model().structure
        columns = zip(structure.parameters, structure.reported_thetas(self._thetas).T, strict=True)
        drawn = ((p, theta) for p, theta in columns if p.is_free and np.ptp(theta) and not p.is_borrowed)
        return {p.name: read_only(p.scale.natural(theta)) for p, theta in drawn}

    @cached_property
    def mean(self) -> Floats:
        """Return each coefficient's posterior mean."""
        return read_only(self.samples.mean(axis=0))

    @cached_property
    def std(self) -> Floats:
        """Return each coefficient's posterior standard deviation."""
        return read_only(self.samples.std(axis=0, ddof=int(self.n_draws > 1)))

    def __len__(self) -> int:
        return self.n_draws

    def __iter__(self) -> Iterator[Floats]:
        return iter(self.samples)

    def __getitem__(self, key: Any) -> Floats:
        return self.samples[:, self._column(key)] if isinstance(key, str) else self.samples[key]

    def _column(self, key: str) -> int:
        """Return a coefficient's column, from its name or from `beta_` and a position, name or one-column term."""
        names, stem = self.coefficient_names, key.removeprefix("beta_")
        if key in names:
            return names.index(key)
        if stem != key:
            if stem.isdecimal() and int(stem) < len(names):
                return int(stem)
            if stem in names:
                return names.index(stem)
            terms = (re.sub(r"\[T\..*?\](?=:|$)", "", name) for name in names)
            found = [
                j
                for j, term in enumerate(terms)
                if stem in (term, re.sub(r"\b(?:C|factor)\(([^(),]*)[^()]*\)", r"\1", term))
            ]
            if len(found) == 1:
                return found[0]
        raise UnknownNameError(f"There is no one coefficient '{key}'. {suggestion(stem, names)}")

    def interval(self, level: float = 0.95) -> Floats:
        """Return equal-tailed credible limits, of shape `(n_coeffs, 2)`."""
        return from_draws(self.samples, level)[1:].T

    def summary(self, level: float = 0.95) -> Summary:
        """Return tables of the means, limits and diagnostics."""
        run = {name: getattr(self, name) for name in _IN_SUMMARY}
        run |= {"credible_interval": level, "config": self.config.to_dict()}
        numbers = (column.tolist() for column in (self.mean, self.std, *self.interval(level).T))
        rows = list(zip(self.coefficient_names, *numbers, strict=True))
        return summarise_draws(run, rows, self.hyperparameters, tails(level))

    def to_numpy(self) -> Floats:
        """Return `samples`, which is read-only."""
        return self.samples

    def to_pandas(self) -> pd.DataFrame:
        """Return a copy of the draws, with a named column for each coefficient."""
        return pd.DataFrame(self.samples, columns=list(self.coefficient_names), copy=True)

    def to_arviz(self, data: Any = None) -> Any:
        """Return ArviZ's container, with a variable for each coefficient and the sampler's statistics.

        With the training `data` it also has `observed_data`, `posterior_predictive` and `log_likelihood`, for the rows
        that were fitted. Draws from the prior give `prior` and `prior_predictive` instead.

        A row's log-likelihood is conditional on the random effects, so `arviz.loo` predicts a new row of a known group.
        A coefficient named `draw` or `chain` has backticks around its name.
        """
        arviz, chains = optional_module("arviz", "arviz"), self.config.n_chains
        columns = [*zip(self.coefficient_names, self.samples.T, strict=True), *self.hyperparameters.items()]
        # xarray reads a slash as a path, so it becomes the division slash.
        variables = {name.replace("/", "∕"): draws.reshape(chains, -1) for name, draws in columns}
        for dimension in variables.keys() & {"chain", "draw"}:  # ArviZ would drop a variable with such a name.
            variables[f"`{dimension}`"] = variables.pop(dimension)
        kind = "prior" if self.method == "prior" else "posterior"
        groups, labels = {kind: variables}, dict[str, Any]()
        if self._statistics:
            groups["sample_stats"] = dict(self._statistics)
        if data is not None:
            fit, x, thetas = self._posterior()
            name, table = fit.structure.description.response.text.replace("/", "∕"), GivenRows.read(fit, data).table
            of_rows = groups_of_rows(fit, table, kind, x, thetas, self._stream_seed or self.config.seed)
            shapes = {1: (-1,), 2: (chains, -1, len(table))}
            groups |= {group: {name: values.reshape(shapes[values.ndim])} for group, values in of_rows.items()}
            labels = {"dims": {name: [f"{name}_row"]}, "coords": {f"{name}_row": table.positions}}
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups, **labels)
        return arviz.from_dict(groups, **labels)

    def simulate(self, data: Any, *, by: str | None = None, seed: int | None = None) -> Floats:
        """Return new responses, with a row for each draw.

        There is a column for each row of `data`, or with `by` for the total of each of that column's levels, in order.
        Without a `seed`, every call gives new noise.
        """
        fit = self._model()
        return simulate(fit, data, self.n_draws, by, seed, lambda table: self._joint(table, draws_for(fit.family)))

    def plot_trace(self, *, coefficients: Sequence[str | int] | str | int | None = None, max_panels: int = 8) -> Any:
        """Return a Matplotlib figure with the chains and the histogram of each coefficient."""
        if coefficients is None:
            coefficients = range(min(check_count(max_panels, "max_panels", 1), self.n_coeffs))
        keys = [coefficients] if isinstance(coefficients, int | np.integer) else as_names(coefficients, "coefficients")
        last = self.n_coeffs - 1
        columns = [
            self._column(key) if isinstance(key, str) else check_count(key, "A coefficient's place", ~last, last)
            for key in keys
        ]
        if not columns:
            raise ModelValidationError("plot_trace needs at least one coefficient.")
        optional_module("matplotlib.pyplot", "plot")
        from nestla.results.plots.traces import trace_figure

        return trace_figure([(self.coefficient_names[j], self.samples[:, j]) for j in columns], self.config.n_chains)

    def predict(self, new_data: Any, *, chunk_size: int | None = 4096, level: float = 0.95) -> dict[str, Floats]:
        """Return the posterior mean and limits of each row's `eta` and `mean`.

        It is a dict of `eta_mean`, `eta_lower`, `eta_upper`, `mean`, `mean_lower` and `mean_upper`. The draws of at
        most `chunk_size` rows are in memory at once.
        """
        tails(level)
        chunk_size = chunk_size if chunk_size is None else check_count(chunk_size, "chunk_size", 1)
        fit = self._model()
        with running(fit.threads), blas_threads(1):
            joint, outcome = self._predictive(new_data)
            return summarise_rows(joint, (self.n_draws, joint.rows), outcome, level, chunk_size)

    def predict_draws(self, new_data: Any) -> PosteriorPredictive:
        """Return joint draws of `eta` and `mean` for all the rows."""
        fit = self._model()
        with running(fit.threads), blas_threads(1):
            joint, outcome = self._predictive(new_data)
            require_memory(2 * self.n_draws * joint.rows, f"Holding {self.n_draws:,} draws of {joint.rows:,} rows")
            eta, mean = np.full((2, self.n_draws, joint.rows), np.nan)

            def keep(places: Ints, draws: Floats) -> None:
                eta.T[places], mean.T[places] = outcome(places, draws)

            joint.each_batch(max(1, BATCH_NUMBERS // self.n_draws), keep)
        return PosteriorPredictive(eta, mean, self.family_kind, self.model_class)

    def _model(self) -> Fit:
        if self._fit is None:
            raise InferenceError("These draws come with no model, so they cannot predict.")
        return self._fit

    def _predictive(self, data: Any) -> tuple[JointDraws, Outcome]:
        fit = self._model()
        kind = draws_for(fit.family)
        table = fit.read(data, [*fit.covariate_names, *kind.outcome_columns(fit)], copy=False)
        warn_of_new_groups(fit, table)
        joint = self._joint(table, kind)
        return joint, joint.outcome(table)

    def _joint(self, table: Table, kind: type[Joint], fit: Fit | None = None) -> Joint:
        """Return joint draws of a table's rows. A `fit` that leaves out some terms can stand in for the model."""
        _, x, thetas = self._posterior()
        return kind(fit or self._model(), table, x, self._stream_seed or self.config.seed, thetas)

    def _posterior(self) -> DrawnPosterior:
        fit, start = self._model(), 0
        x = np.empty((fit.x.size, self.n_draws))
        for block, _, coefficients, _ in fit.structure.blocks:
            if block.report is None:
                x[coefficients] = self.samples[:, start : start + block.size].T
            start += block.label_count
        x[fit.structure.hidden] = np.transpose(self._hidden)  # type: ignore[arg-type]
        return DrawnPosterior(fit, x, self._thetas)

    def save(self, path: PathLike) -> Path:
        """Write an `.npz` file that `nestla.load_posterior` opens, and return its path."""
        return write_archive(path, "posterior", SavedDraws(*(getattr(self, item.name) for item in fields(self))))

    @classmethod
    def load(cls, path: PathLike) -> "PosteriorSamples":
        """Open saved draws, as `nestla.load_posterior` does."""
        return cls(*read_archive(path, "posterior"))
