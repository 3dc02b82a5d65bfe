"""This module derives the seed of a random stream from a user's seed and from the posterior that is drawn."""

import hashlib

import numpy as np

from nestla.engines.fitting.fit import Fit


def stream_seed(seed: int, fit: Fit) -> int:
    """Return a seed that differs between models and between tables, so that their draws are independent.

    The estimates stand for the model and its data. They are rounded, so that a saved copy gets the same stream.
    """
    names = [fit.family.title, *(placed.block.name for placed in fit.structure.blocks)]
    estimates = np.arcsinh([fit.log_marginal_likelihood, fit.x.sum()]) * [1e5, 1e3]
    text = repr((seed, names, fit.problem.totals.rows, [round(value) for value in estimates]))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])
