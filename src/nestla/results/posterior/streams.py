"""This module derives the seed of a random stream from a user's seed and from the posterior that is drawn."""

import hashlib
import secrets

import numpy as np

from nestla.arguments import resolve_seed
from nestla.engines.fitting.fit import Fit


def stream_seed(seed: int, fit: Fit) -> int:
    """Return a seed that differs between models and between tables, so that their draws are independent.

    The estimates stand for the model and its data. They are rounded, so that a saved copy gets the same stream.
    """
    names = [fit.family.title, *(placed.block.name for placed in fit.structure.blocks)]
    estimates = np.arcsinh([fit.log_marginal_likelihood, fit.x.sum()]) * [1e5, 1e3]
    text = repr((seed, names, fit.problem.totals.rows, [round(value) for value in estimates]))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


def simulation_seed(seed: int | None, fit: Fit) -> int:
    """Return the seed of a stream of new responses, which differs at every call unless the user gave one."""
    return stream_seed(secrets.randbits(64) if seed is None else resolve_seed(seed), fit)
