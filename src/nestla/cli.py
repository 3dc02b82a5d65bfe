"""The command line. Commands import what they need, so that `--help` is quick."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from nestla.errors import NestlaError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _text(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, show_default=False)


@app.callback()
def main() -> None:
    """Bayesian additive and mixed models."""


@app.command()
def fit(
    data: Annotated[Path, typer.Argument(help="A CSV, TSV or Parquet file.", metavar="DATA")],
    formula: Annotated[str, _text("For example 'y ~ s(age) + (1|site)'.", "TEXT")],
    output: Annotated[Path, _text("A new directory for the results.", "DIR")],
    family: Annotated[
        str,
        _text(
            "gaussian, binomial, poisson, nbinomial, gamma, beta, student-t, tweedie, zero-inflated-poisson, "
            "zero-inflated-nbinomial or ordinal. By default it is chosen from the response.",
            "NAME",
        ),
    ] = "auto",
    link: Annotated[str | None, _text("identity, log, logit, probit or cloglog.", "NAME")] = None,
    offset: Annotated[str | None, _text("Added to the predictor.", "COLUMN")] = None,
    weights: Annotated[str | None, _text("Each row's precision, or its likelihood's weight.", "COLUMN")] = None,
    frequencies: Annotated[str | None, _text("How many times each row counts.", "COLUMN")] = None,
    trials: Annotated[str | None, _text("Binomial trials.", "COLUMN")] = None,
    noise_formula: Annotated[str | None, _text("A right-hand side for the log of sigma or phi.", "TEXT")] = None,
    noise_offset: Annotated[str | None, _text("Added to that predictor.", "COLUMN")] = None,
    zero_formula: Annotated[str | None, _text("A right-hand side for the logit of an extra zero.", "TEXT")] = None,
    threads: Annotated[int | None, typer.Option(help="The most cores to use.", min=1)] = None,
    encoding: Annotated[str, _text("Of a delimited file, if it is not UTF-8.", "NAME")] = "utf-8-sig",
    date_format: Annotated[str | None, _text("For example %d/%m/%Y.", "FORMAT")] = None,
) -> None:
    """Fit a model to a table, print its summary and write the results."""
    from nestla.files.atomic import require_new
    from nestla.files.run_directory import write_run
    from nestla.files.tables import read_table
    from nestla.formula.api import columns_named, fit

    columns = {
        "offset": offset,
        "weights": weights,
        "frequencies": frequencies,
        "trials": trials,
        "noise_offset": noise_offset,
    }
    config: dict[str, Any] = {
        "formula": formula,
        "family": family,
        "link": link,
        "noise_formula": noise_formula,
        "zero_formula": zero_formula,
        **columns,
    }
    with _plain_messages():
        require_new(output)
        wanted = dict.fromkeys(filter(None, columns.values()), False) | columns_named(
            formula, noise_formula, zero_formula
        )
        frame = read_table(data, wanted, encoding, date_format)
        model = fit(frame, threads=threads, **config)
        write_run(output, model, frame, config | {"family": model._fit.family.key, "link": model._fit.family.link})
    typer.echo(
        f"{model.summary()}\n\nengine={model._fit.engine} log_marginal_likelihood={model.log_marginal_likelihood:.6f}"
    )


@contextmanager
def _plain_messages() -> Iterator[None]:
    """A user's mistake is a sentence on standard error, with no traceback."""
    with warnings.catch_warnings(action="default"):
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        try:
            yield
        except (NestlaError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None
