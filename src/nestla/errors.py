"""The errors and warnings that nestla raises, and the phrases that their messages share."""

import difflib
import inspect
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
    """A fit has no valid result.

    It is also raised if there is too little memory.
    """


class InferenceConvergenceError(InferenceError):
    """The search for the mode of the coefficients failed."""


class OptimizationError(InferenceError):
    """The search for the hyperparameters found no valid optimum."""


class DenseReferenceLimitError(InferenceError):
    """A dense covariance matrix is too large to build."""


class NestlaWarning(UserWarning):
    """There is something about the data or the fit that the user should know."""


_subject = ContextVar("subject", default="")


@contextmanager
def concerning(submodel: str) -> Iterator[None]:
    """Start each error and warning with the name of the submodel that it is about, unless that name is empty."""
    token = _subject.set(subject := submodel and f"In the submodel '{submodel}': ")
    try:
        yield
    except NestlaError as error:
        error.args = (subject + str(error),)
        raise
    finally:
        _subject.reset(token)


def warn(message: str) -> None:
    """Give a `NestlaWarning` that points at the caller's own line."""
    package = str(Path(__file__).parent)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(_subject.get() + message, NestlaWarning, stacklevel=level)


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Hold back all warnings. Their messages are in the list once the context has ended."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NestlaWarning)
        yield (messages := list[str]())
    messages += [str(warning.message) for warning in caught]


def listing(items: Iterable[object], most: int = 10) -> str:
    """Quote the first few items, and count the rest."""
    quoted = [f"'{item}'" for item in items]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def plain_spelling(text: object) -> str:
    """Return a term's text without its spaces and quotes, which two spellings of it may differ in."""
    return re.sub(r"""[\s'"]""", "", str(text))


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the known name of which `name` is a misspelling, or else lists the known names."""
    options = dict.fromkeys(map(str, known))
    alike = [option for option in options if _is_misspelling(str(name), option, len(options) == 1)]
    if alike:
        return f"Did you mean '{difflib.get_close_matches(str(name), alike, n=1, cutoff=0)[0]}'?"
    return f"The choices are {listing(options, 30)}." if options else "There are none."


def _is_misspelling(given: str, known: str, is_only_choice: bool) -> bool:
    """Return whether two names differ only in case, accents, punctuation, or a slip in one word.

    A term such as `s(x)` is named by the user's own formula, so any similar term of the same function qualifies.
    """
    if "(" in given and given.partition("(")[0] == known.partition("(")[0] != known:
        return difflib.SequenceMatcher(None, given, known).ratio() >= 0.6
    ours, theirs = (re.findall(r"[^\W_]+", re.sub("[\u0300-\u036f]", "", _folded(name))) for name in (given, known))
    if len(ours) != len(theirs):
        return "".join(ours) == "".join(theirs)
    different = [(a, b) for a, b in zip(ours, theirs, strict=True) if a != b]
    return len(different) <= 1 and all(_is_slip(a, b, is_only_choice) for a, b in different)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKD", name).casefold()


def _shared_length(a: str, b: str) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _is_slip(given: str, known: str, is_only_choice: bool) -> bool:
    """Return whether one typing error turns `known` into `given`.

    Another first letter, last letter or digit makes another name, as in nbinomial, sinh and rw3. So does any other
    letter in a short word, as in lag and log.
    """
    if given[0] != known[0] or re.findall(r"\d", given) != re.findall(r"\d", known):
        return False
    if re.sub(r"(.)\1", r"\1", given) == re.sub(r"(.)\1", r"\1", known):
        return True
    start = _shared_length(given, known)
    end = _shared_length(given[start:][::-1], known[start:][::-1])
    typed, meant = given[start : len(given) - end], known[start : len(known) - end]
    if len(typed) == 2 and typed == meant[::-1]:
        return True
    if len(typed) > 1 or len(meant) > 1:
        return False
    if not typed:
        return len(known) >= 4
    return (len(known) >= 5 or is_only_choice) and (end > 0 or (typed, meant) == ("s", ""))
