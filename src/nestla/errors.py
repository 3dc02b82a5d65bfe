"""The errors and warnings that nestla raises, and the phrases that their messages share."""

import difflib
import inspect
import warnings
from collections.abc import Iterable
from pathlib import Path


class NestlaError(Exception):
    """The base of every error that nestla raises."""


class ConfigurationError(NestlaError, ValueError):
    """A document or file cannot be used."""


class FormulaError(NestlaError, ValueError):
    """A formula cannot be read, or uses something outside the formula language."""


class ModelValidationError(NestlaError, ValueError):
    """The parts of a model do not fit together."""


class ArgumentTypeError(ModelValidationError, TypeError):
    """An argument has the wrong type."""


class UnknownNameError(NestlaError, KeyError):
    """The model has no term, group or coefficient of that name."""

    __str__ = Exception.__str__  # KeyError's would quote the whole message


class MissingExtraError(NestlaError, ImportError):
    """An optional package is not installed."""


class DataContractError(NestlaError, ValueError):
    """A table, column or value is invalid, in fitting or in prediction."""


class CompilationError(NestlaError, ValueError):
    """A term or constraint cannot be built from the data."""


class UnsupportedEngineError(NestlaError, ValueError):
    """The engine is unknown, or does not suit the likelihood."""


class InferenceError(NestlaError, RuntimeError):
    """A fit has no valid result."""


class InferenceConvergenceError(InferenceError):
    """The search for the mode of the coefficients failed."""


class OptimizationError(InferenceError):
    """The search for the hyperparameters found no valid optimum."""


class DenseReferenceLimitError(InferenceError):
    """A dense covariance matrix is too large to build."""


class NestlaWarning(UserWarning):
    """There is something about the data or the fit that the user should know."""


def warn(message: str) -> None:
    """Give a `NestlaWarning` that points at the caller's own line."""
    package = str(Path(__file__).parent)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, NestlaWarning, stacklevel=level)


def listing(items: Iterable[object], most: int = 10) -> str:
    """Quote the first few items, and count the rest."""
    quoted = [f"'{item}'" for item in items]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the nearest known name, or else lists the known names."""
    folded = {str(option).strip().casefold(): option for option in known}
    nearest = difflib.get_close_matches(str(name).strip().casefold(), folded, n=1)
    if nearest:
        return f"Did you mean '{folded[nearest[0]]}'?"
    return f"The choices are {listing(folded.values(), 30)}." if folded else "There are none."
