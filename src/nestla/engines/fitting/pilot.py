"""This module shows a family what a pilot fit says of each row, so that the family can calibrate itself."""

from functools import partial

import numpy as np

from nestla.data.source import Source
from nestla.data.table import Table
from nestla.engines.fitting.growth import Attempt
from nestla.families.base import Observations, PilotFit
from nestla.model.problem import Chunk
from nestla.numerics.arrays import Floats

_MOST_ROWS = 1_000_000  # A family sees an even sample of about this many rows. More would take more memory.
# A row's leverage counts up to this. A higher limit undoes more of its pull on its own fit, and magnifies rounding.
_MOST_LEVERAGE = 0.9


def pilot_rows(pilot: Attempt, observed: Source) -> PilotFit:
    """Return the main predictor of the rows in a fit, with its variance and its value if the row is left out."""
    problem, mode, stride = pilot.problem, pilot.fit.mode, 1 + len(observed) // _MOST_ROWS
    design, response = problem.design.at(mode.x), problem.response
    raw, spread = problem.design.columns.to_raw(mode.x), design.spread(mode.covariance)

    def of_chunk(chunk: Chunk) -> Floats:
        rows, eta = chunk.observations, problem.predictors(chunk, raw)
        variance = design.quadratic_forms(chunk.rows, spread)[0]
        density = response.log_density(rows, eta, mode.theta, 2) * (rows.frequency / rows.copies)
        left_out = eta[0] - variance * density[0] / (1 - np.clip(-variance * density[0, 0], 0, _MOST_LEVERAGE))
        columns = np.broadcast_arrays(*rows, eta[0], left_out, variance, *response.auxiliaries(eta, mode.theta))
        return np.array([column[::stride] for column in columns])

    def of_part(part: Table) -> Floats:
        return np.hstack(problem.on(part).each(of_chunk))

    columns = observed.gather(of_part, partial(np.append, axis=1))
    rows, (eta, left_out, variance, *auxiliaries) = np.split(columns, [len(Observations._fields)])
    edf, is_penalised = float(pilot.fit.edf.sum()), len(problem.parameters) > len(response.parameters)
    return PilotFit(
        Observations(*rows), eta, left_out, variance, auxiliaries, edf, problem.totals.frequency, is_penalised
    )
