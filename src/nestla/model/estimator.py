"""The choices of how a model is estimated, and of how its standard errors are found."""

from dataclasses import dataclass

from nestla.arguments import check_choice
from nestla.errors import ModelValidationError

METHODS = ("reml", "ml")


@dataclass(frozen=True)
class Estimator:
    """The criterion for the hyperparameters. The default is REML."""

    method: str = "reml"

    @classmethod
    def read(cls, is_integrated: bool, method: str | None = None) -> "Estimator":
        """Check the keywords of a fit, of which None is the default."""
        check_choice(method, "method", (None, *METHODS))
        estimator = cls(method or "reml")
        if is_integrated and estimator != cls():
            raise ModelValidationError(
                "hyperparameters='integrate' gives a posterior, and maximises nothing, so it cannot take method='ml'."
            )
        return estimator
