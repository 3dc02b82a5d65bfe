"""The default prior of a field's range."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class PCRange:
    """The penalised-complexity prior of a range, with P(range < lower) = alpha (Fuglstad et al. 2019)."""

    lower: float
    alpha: float
    dimension: int

    def __repr__(self) -> str:
        return f"penalised complexity, with P(range < {self.lower:.4g}) = {self.alpha}"

    def logpdf(self, value: float) -> float:
        distance = -math.log(self.alpha) * (self.lower / value) ** (self.dimension / 2)
        return float(math.log(0.5 * self.dimension * distance / value) - distance)
