"""The options and the error handling that the commands share. Slow imports wait until a table is read."""

import codecs
import functools
import inspect
import io
import re
import signal
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from nestla.errors import NestlaError

Command = Callable[..., None]


class _App(typer.Typer):
    """A program that also reports a failure to print, as on a full disk, in one sentence."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack the letters of a level.
        try:
            return super().__call__(*arguments, **options)
        except OSError as error:
            typer.echo(f"Error: The output could not be printed: {error.strerror or error}.", err=True)
            with suppress(OSError):
                sys.stdout.close()  # Python would otherwise try the unwritten text again at exit.
            sys.exit(1)


def new_app() -> typer.Typer:
    return _App(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def option(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, show_default=False)


TABLE_HELP = "a table: text, a workbook, or a Parquet, Feather, Stata, SPSS, SAS or RDS file."
TABLES_HELP = f"{TABLE_HELP} A joint model can take NAME=FILE for each submodel."
Data = Annotated[Path, typer.Argument(help=f"The file of {TABLE_HELP}", metavar="DATA")]
Directory = Annotated[Path, option("A new directory for the results.", "DIR")]
Threads = Annotated[int | None, typer.Option(help="The most cores to use.", min=1)]


def gathered(into: str, options: Mapping[str, Any]) -> Callable[[Command], Command]:
    """Give a command further options. Those that the user sets reach it as one mapping, in the parameter `into`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            given = {name: value for name in options if (value := arguments.pop(name)) is not None}
            command(**arguments, **{into: given})

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != into]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in options.items()
        ]
        gather.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        return gather

    return decorate


reads_a_table = gathered(
    "reading",
    {
        "sheet": Annotated[str | None, option("The sheet of a workbook, or the file of a zip, to read.", "NAME")],
        "encoding": Annotated[
            str | None, option("The encoding of text that is not Unicode. cp1252 by default.", "NAME")
        ],
        "decimal": Annotated[str | None, option("The table's decimal mark: a point or a comma.", "MARK")],
        "thousands": Annotated[str | None, option("The table's thousands separator.", "MARK")],
        "date_format": Annotated[str | None, option("The format of the table's dates, as in %d/%m/%Y.", "FORMAT")],
        "missing": Annotated[
            list[str] | None, option("A missing code, in place of NA and the like. Can be repeated.", "TEXT")
        ],
    },
)


@contextmanager
def as_usage(option: str | None = None) -> Iterator[None]:
    """Report our errors as usage errors, which exit with 2. Use it for values that are wrong for any data."""
    try:
        yield
    except NestlaError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def files_by_submodel(files: Sequence[Path], names: Collection[str]) -> dict[str, Path]:
    """Return the file of each submodel's table, from arguments `NAME=FILE` and at most one `FILE` for all the rest."""
    parts = (str(file).partition("=") for file in files)
    found = [
        (name, Path(path)) if name in names and path else ("", file)
        for (name, _, path), file in zip(parts, files, strict=True)
    ]
    given = dict(found)
    if len(given) < len(files) or not ("" in given or given.keys() == set(names)) or len(given) > len(names):
        example = " ".join(f"{name}=FILE" for name in names)
        raise typer.BadParameter(f"give one table for all the submodels, or one for each, as in {example}.")
    return {name: given.get(name) or given[""] for name in names}


def reading_options(given: dict[str, Any]) -> dict[str, Any]:
    """Check the options of `reads_a_table`, and return them as fields of a `Reading`."""
    options = dict(given)
    decimal, thousands = given.get("decimal"), options.pop("thousands", None)
    if decimal not in (None, ".", ",") or thousands not in (None, *{*".,' "} - {decimal}):
        raise typer.BadParameter("--decimal is a point or a comma; --thousands is the other, a space or an apostrophe.")
    if thousands in (".", ","):
        options["decimal"] = ".,".replace(thousands, "")
    for name, check in (("encoding", codecs.lookup), ("date_format", _check_date_format)):
        try:
            check(given[name]) if name in given else None
        except (LookupError, ValueError, re.error) as error:
            raise typer.BadParameter(f"{error}.", param_hint=f"--{name.replace('_', '-')}") from None
    return options


def _check_date_format(date_format: str) -> None:
    import pandas as pd

    pd.to_datetime(["?"], format=date_format, errors="coerce")


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print warnings and errors as sentences on standard error, with no traceback, and exit with 1 on an error."""
    with warnings.catch_warnings(action="default"), _abrupt_interrupt():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        try:
            yield
        except (NestlaError, OSError, MemoryError) as error:
            typer.echo(f"Error: {_sentence(error)}", err=True)
            raise typer.Exit(1) from None


def _sentence(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: '{error.filename}'."
    return f"The memory ran out. {error}" if isinstance(error, MemoryError) else str(error)


@contextmanager
def _abrupt_interrupt() -> Iterator[None]:
    """Let Ctrl-C end the process at once, even inside a long factorisation. A write under way still finishes."""
    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL if callable(before) else before)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
