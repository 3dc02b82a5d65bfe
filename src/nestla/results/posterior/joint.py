"""This module draws the predictors of new rows jointly, a batch of rows at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.special import logsumexp

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.families.base import Family, Observations
from nestla.families.curves import CurveFamily, Survival
from nestla.formula.expressions import names_in
from nestla.model.structure import offsets
from nestla.numerics.arrays import Floats, Ints, evenly
from nestla.numerics.calculus.jet import Value
from nestla.numerics.runtime.progress import progress
from nestla.numerics.runtime.threads import parallel_map
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import LogVariance
from nestla.results.prediction.curves import Curves, baseline_of, own_responses
from nestla.results.prediction.predictors import complete_rows, unestimable, warn_unestimable
from nestla.results.prediction.readings import Readings
from nestla.terms.base import NewLevelCovariance

Result = TypeVar("Result")

BATCH_NUMBERS = 2**17  # Larger batches make fewer calls, but leave a core's cache.
_ROWS_ENCODED_AT_ONCE = 2**14  # More rows share the fixed cost of building a design matrix, but take more memory.
_BATCHES_AT_ONCE = 256  # More batches keep the cores busier, but more of their results wait in memory.
_MOST_STRATA = 32  # More clusters of θ give new levels a more exact prior, at one design matrix each.

# An outcome maps row positions and their predictors (K, rows, draws) to `eta` and `mean`, each (rows, draws).
Outcome = Callable[[Ints, Floats], tuple[Floats, Floats]]


class _Stratum(NamedTuple):
    """The draws that share one θ."""

    theta: Floats
    draws: Ints | slice
    raw: Floats
    new_level_covariances: list[tuple[int, NewLevelCovariance]]


class JointDraws:
    """Joint draws of the predictors in the rows of a table.

    The effects of new groups and times are drawn from their prior, and shared by the rows that have them. Each such
    effect has its own random stream, so nothing depends on how the rows are batched.
    """

    def __init__(self, fit: Fit, table: Table, coefficients: Floats, seed: int, thetas: Floats | None = None) -> None:
        """Take draws of the `coefficients` (p, draws), and of the `thetas` (draws, m) unless θ is fixed."""
        self._fit, self._seed, self.draws = fit, seed, coefficients.shape[1]
        self._table, self._places = complete_rows(fit, table)
        self.rows, self.theta = len(table), fit.theta if thetas is None else thetas.T
        raw = fit.structure.columns.to_raw(coefficients)
        new_level_covariances = fit.structure.new_level_covariances(self._table, fit.theta)
        self._strata = [_Stratum(fit.theta, slice(None), np.ascontiguousarray(raw), new_level_covariances)]
        if new_level_covariances and thetas is not None:  # only new groups and times depend on θ
            self._strata = [
                _Stratum(
                    theta,
                    own,
                    np.ascontiguousarray(raw[:, own]),
                    fit.structure.new_level_covariances(self._table, theta),
                )
                for theta, own in _clusters(thetas, fit.problem.parameters)
            ]

    @staticmethod
    def outcome_columns(fit: Fit) -> list[str]:
        """Return the names of the columns that `outcome` reads, beyond the covariates."""
        return []

    def outcome(self, table: Table) -> Outcome:
        """Return the function that turns a batch's predictors into draws of `eta` and `mean`."""

        def of_rows(places: Ints, eta: Floats) -> tuple[Floats, Floats]:
            family, arguments = self._fit.family, (eta[0], *self._fit.structure.response.auxiliaries(eta, self.theta))
            return family.index(*arguments), np.array(family.expectation(*arguments))

        return of_rows

    def predictands(self, places: Ints, eta: Floats, readings: Readings | None) -> dict[Hashable, Floats]:
        """Return the draws (rows, draws) of each quantity that an average is taken of, by name."""
        family, response = self._fit.family, self._fit.structure.response
        linked = family.predictands(eta[0], *response.auxiliaries(eta, self.theta))
        return {name: family.response_mean(own) for name, own in linked.items()}

    def responses(self, rng: np.random.Generator, rows: Observations, places: Ints, eta: Floats) -> Value:
        """Draw new responses (rows, draws) for the rows at `places`, given their `eta` (K, rows, draws)."""
        return self._fit.family.draw(rng, rows, eta[0], *self._fit.structure.response.auxiliaries(eta, self.theta))

    def each_batch(
        self, rows: int, function: Callable[[Ints, Floats], Result], then: Callable[[Result], None] = lambda _: None
    ) -> None:
        """Call `function` in parallel on each batch's row positions and predictors (K, rows, draws).

        `then` receives the results in order. Rows that cannot be predicted are skipped.
        """
        structure, lost = self._fit.structure, []
        step = min(_ROWS_ENCODED_AT_ONCE, rows * _BATCHES_AT_ONCE)
        with progress("Predicting", len(self._table)) as tick:
            for start in range(0, len(self._table), step):
                table = self._table.take(slice(start, start + step))
                encoded = [structure.project(table, stratum.theta)[0] for stratum in self._strata]
                predictors, width = range(structure.response.predictors), structure.columns.raw_size
                designs = [[each.matrix(k, width) for k in predictors] for each in encoded]
                is_lost = unestimable(self._fit, encoded[0]).any(axis=0)
                kept = np.flatnonzero(~is_lost)
                work = partial(self._batch, function, designs, offsets(structure.description, table), start)
                for result in parallel_map(work, np.split(kept, range(rows, kept.size, rows)) if kept.size else []):
                    then(result)
                lost.append(table.positions[is_lost])
                tick(len(table))
        if lost:
            warn_unestimable(self._fit, np.concatenate(lost))

    def _batch(
        self, function: Callable[[Ints, Floats], Result], designs: list[Any], offset: Floats, start: int, rows: Ints
    ) -> Result:
        eta = np.empty((len(offset), rows.size, self.draws))
        for stratum, own in zip(self._strata, designs, strict=True):
            for k, design in enumerate(own):
                eta[k][:, stratum.draws] = design[rows] @ stratum.raw + offset[k, rows, None]
            for index, (k, covariance) in enumerate(stratum.new_level_covariances):
                eta[k][:, stratum.draws] += self._new_level_effects(covariance, index, start + rows, stratum.draws)
        return function(self._places[start + rows], eta)

    def _new_level_effects(self, covariance: NewLevelCovariance, index: int, rows: Ints, draws: Ints | slice) -> Any:
        """Return the draws (rows, draws) of one term's effects at new levels, or zero if the rows have none."""
        weights = covariance.loadings[rows] @ covariance.root
        if not weights.nnz:
            return 0.0
        needed = np.unique(weights.indices)
        streams = (np.random.default_rng([self._seed, 1, index, int(effect)]) for effect in needed)
        effects = weights[:, needed]
        effects.sort_indices()
        return effects @ np.array([stream.standard_normal((self.draws,))[draws] for stream in streams])


def _clusters(thetas: Floats, parameters: Sequence[Parameter]) -> Iterator[tuple[Floats, Ints]]:
    """Cluster `thetas` (draws, m), and yield each cluster's mean θ and its draws' positions.

    Variances are averaged on their natural scale, and not as logs.
    """
    centres = np.unique(thetas, axis=0)
    centres = centres[evenly(len(centres), _MOST_STRATA)]
    scale = thetas.std(axis=0) + 1e-9
    nearest = np.argmin([np.square((thetas - centre) / scale).sum(axis=1) for centre in centres], axis=0)
    is_variance = [isinstance(parameter.scale, LogVariance) for parameter in parameters]
    for index in np.unique(nearest):
        own = thetas[draws := np.flatnonzero(nearest == index)]
        yield np.where(is_variance, logsumexp(own, axis=0, b=1 / draws.size), own.mean(axis=0)), draws


class JointCurves(JointDraws):
    """Joint draws for a family that models a whole curve, which is evaluated at each row's own response."""

    def __init__(self, fit: Fit, table: Table, coefficients: Floats, seed: int, thetas: Floats | None = None) -> None:
        super().__init__(fit, table, coefficients, seed, thetas)
        self._baseline = baseline_of(fit, table, coefficients, seed)

    def curves(self, places: Ints, eta: Floats) -> Curves:
        """Return a curve for each row and draw of a batch, given its `eta` (K, rows, draws)."""
        return Curves(self._fit.structure.response, eta, self.theta, self._baseline and self._baseline.take(places))

    @staticmethod
    def outcome_columns(fit: Fit) -> list[str]:
        return names_in(fit.structure.description.response)

    def outcome(self, table: Table) -> Outcome:
        y = own_responses(self._fit, table)

        def of_curves(places: Ints, eta: Floats) -> tuple[Floats, Floats]:
            curves, own = self.curves(places, eta), y[places, None]
            index = curves.linear_predictor(own)
            return index, self._mean(curves, own, index)

        return of_curves

    def predictands(self, places: Ints, eta: Floats, readings: Readings | None) -> dict[Hashable, Floats]:
        curves = self.curves(places, eta)
        if readings is None:
            return {"median": curves.quantile(np.full(eta[0].shape, 0.5))}
        return {float(time): readings.of(curves, time) for time in readings.times}

    def responses(self, rng: np.random.Generator, rows: Observations, places: Ints, eta: Floats) -> Value:
        return self.curves(places, eta).quantile(rng.random(eta[0].shape))

    def _mean(self, curves: Curves, y: Floats, index: Floats) -> Floats:
        return index.copy()


class JointSurvival(JointCurves):
    """Joint draws whose `mean` is the probability of surviving to each row's own time."""

    def _mean(self, curves: Curves, y: Floats, index: Floats) -> Floats:
        return np.exp(curves.log_survival(y))


def draws_for(family: Family) -> type[JointDraws]:
    if isinstance(family, Survival):
        return JointSurvival
    return JointCurves if isinstance(family, CurveFamily) else JointDraws
