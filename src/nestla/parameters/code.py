"""A function that a user put in a slot of a family or term."""

from collections.abc import Callable
from typing import Any

from nestla.errors import ArgumentTypeError, ModelValidationError


class Code:
    """A saved model holds no code, so it keeps only the description. Pickle keeps the function too."""

    def __init__(self, function: Callable[..., Any] | None, description: str) -> None:
        if not (function is None or callable(function)):
            raise ArgumentTypeError(f"The {description} must be a function, not {function!r}.")
        self.function, self.description = function, description

    def __repr__(self) -> str:
        return f"<{self.description}>"

    def __call__(self, *arguments: Any) -> Any:
        if self.function is None:
            raise ModelValidationError(
                f"The {self.description} is code, which was not saved with the model. "
                "Fit the model again, or keep it with pickle."
            )
        return self.function(*arguments)

    def __getstate__(self) -> dict[str, Any]:
        return {"function": None, "description": self.description}

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.function, self.description)
