import os
import signal
import warnings

# The released files' answers were recorded with these kernels. With AVX-512's, release 0.1.0 itself misses its record
# of one ill-conditioned model. OpenBLAS reads this when NumPy is imported.
os.environ.setdefault("OPENBLAS_CORETYPE", "Haswell")

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

# ArviZ's first import of a day warns and writes a file. Here that is done before parallel workers can race for it.
with warnings.catch_warnings(action="ignore"):
    import arviz  # noqa: F401

# A shell's background job ignores Ctrl-C, and then a test that interrupts an endless run would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def wave():
    """A sine wave, six groups with rising means, and noise that needs no seed."""
    i = np.arange(60)
    x = i / 59
    return pd.DataFrame({"x": x, "g": i % 6, "y": np.sin(6 * x) + 0.5 * (i % 6) + 0.3 * np.sin(i * i)})
