"""This module tabulates the fixed effects."""

import pandas as pd

from nestla.engines.fitting.fit import Fit
from nestla.results.estimates import ESTIMATE_COLUMNS, tails
from nestla.results.summaries.summarise import fixed_records, ratio_name


def coefficients(fit: Fit, exponentiate: bool, level: float) -> pd.DataFrame:
    """Return the estimate table of the fixed effects, indexed by name. Those that are aliased have NaN."""
    tails(level)
    records = list(fixed_records(fit, level, bool(ratio_name(fit, exponentiate))))
    return pd.DataFrame(records, columns=["name", *ESTIMATE_COLUMNS]).set_index("name").astype(float)
