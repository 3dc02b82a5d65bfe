"""The settings of a run, and their defaults."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from nestla.arguments import check_count, check_number, resolve_seed

# These bound the default number of draws in a chain. More draws have less Monte Carlo error, and take longer.
_FEWEST_DRAWS = 500
_MOST_DRAWS = 10_000
_MOST_FACTORISED_DRAWS = 2_000  # where each draw needs a factorisation of its own
_MOST_NUMBERS = 2**26  # limits the memory of all chains' draws
_MOST_ROW_VISITS = 10**9  # limits the time, as draws times rows


@dataclass(frozen=True)
class SamplingConfig:
    """The settings that a run used, with the defaults filled in. Draws are counted for each chain."""

    n_samples: int  # kept draws in each chain
    n_warmup: int
    n_chains: int
    target_accept: float
    seed: int

    @classmethod
    def resolve(
        cls,
        coefficients: int,
        rows: int,
        samples: int | None,
        warmup: int | None,
        chains: int | None,
        target_accept: float | None,
        seed: int | None,
        is_refactorised: bool = False,
    ) -> "SamplingConfig":
        """Fill in the defaults. A model with more coefficients gets more draws, as far as memory and time allow."""
        chains = (2 if coefficients <= 50 else 4) if chains is None else check_count(chains, "chains", 1)
        wanted = round(150 * coefficients * (1 + 2 * math.sqrt(coefficients)))
        most = _MOST_FACTORISED_DRAWS if is_refactorised else _MOST_DRAWS
        affordable = min(most, _MOST_NUMBERS // (chains * coefficients), _MOST_ROW_VISITS // (chains * rows))
        samples = max(min(wanted, affordable), _FEWEST_DRAWS) if samples is None else check_count(samples, "samples", 1)
        return cls(
            samples,
            samples if warmup is None else check_count(warmup, "warmup", 0),
            chains,
            0.8 if target_accept is None else check_number(target_accept, "target_accept", 0, 1),
            resolve_seed(seed),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings by name."""
        return asdict(self)
