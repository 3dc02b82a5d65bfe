"""The choices of how a model is estimated, and of how its standard errors are found."""

from dataclasses import dataclass

from nestla.arguments import check_choice, check_flag
from nestla.errors import ModelValidationError
from nestla.formula.tree import Node

METHODS = ("reml", "ml")
DDFS = ("satterthwaite", "kenward-roger")


@dataclass(frozen=True)
class Estimator:
    """The criterion for the hyperparameters, the method for degrees of freedom, and the units of any sandwich."""

    method: str = "reml"
    ddf: str = "satterthwaite"
    cluster: Node | None = None
    is_robust: bool = False  # whether each row is a cluster

    @classmethod
    def read(
        cls, is_integrated: bool, method: str | None, ddf: str | None, cluster: Node | None, robust: bool | None
    ) -> "Estimator":
        """Check the keywords of a fit, of which None is the default. As in `coxph`, clusters outrank `robust`."""
        check_choice(method, "method", (None, *METHODS))
        check_choice(ddf, "ddf", (None, *DDFS))
        check_flag(False if robust is None else robust, "robust")
        estimator = cls(method or "reml", ddf or "satterthwaite", cluster, bool(robust) and not cluster)
        if is_integrated and (given := estimator._given):
            raise ModelValidationError(
                f"hyperparameters='integrate' gives a posterior, with limits of its own, so it cannot take {given[0]}."
            )
        if estimator.is_kenward_roger and (others := estimator._given[1:]):
            raise ModelValidationError(
                f"ddf='kenward-roger' adjusts the model's own errors under REML, so it cannot take {others[0]}."
            )
        return estimator

    @property
    def is_kenward_roger(self) -> bool:
        return self.ddf == "kenward-roger"

    @property
    def has_sandwich(self) -> bool:
        return bool(self.cluster) or self.is_robust

    @property
    def inputs(self) -> list[Node]:
        """Return the expressions that a fit reads for its standard errors alone."""
        return [self.cluster] if self.cluster else []

    @property
    def _given(self) -> list[str]:
        spelled = {"ddf='kenward-roger'": self.is_kenward_roger, "method='ml'": self.method == "ml"}
        spelled |= {"cluster": bool(self.cluster), "robust=True": self.is_robust}
        return [text for text, is_given in spelled.items() if is_given]
