"""The command line. Commands import what they need, so that `--help` is quick."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from nestla.errors import NestlaError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _text(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, show_default=False)


Data = Annotated[Path, typer.Argument(help="A CSV, TSV or Parquet file.", metavar="DATA")]
Saved = Annotated[Path, typer.Argument(help="A saved model, such as a run's model.npz.", metavar="MODEL")]
Directory = Annotated[Path, _text("A new directory for the results.", "DIR")]
Threads = Annotated[int | None, typer.Option(help="The most cores to use.", min=1)]
Encoding = Annotated[str, _text("Of a delimited file, if it is not UTF-8.", "NAME")]
DateFormat = Annotated[str | None, _text("For example %d/%m/%Y.", "FORMAT")]


class Treatment(StrEnum):
    OPTIMIZE = "optimize"
    INTEGRATE = "integrate"


@app.callback()
def main() -> None:
    """Bayesian additive and mixed models."""


@app.command()
def fit(
    files: Annotated[
        list[Path],
        typer.Argument(help="A YAML document, unless --formula is given, and a table.", metavar="[CONFIG] DATA"),
    ],
    output: Directory,
    formula: Annotated[str | None, _text("For example 'y ~ s(age) + (1|site)'.", "TEXT")] = None,
    family: Annotated[
        str | None,
        _text(
            "gaussian, binomial, poisson, nbinomial, gamma, beta, student-t, tweedie, zero-inflated-poisson, "
            "zero-inflated-nbinomial or ordinal. By default it is chosen from the response.",
            "NAME",
        ),
    ] = None,
    link: Annotated[str | None, _text("identity, log, logit, probit or cloglog.", "NAME")] = None,
    offset: Annotated[str | None, _text("Added to the predictor.", "COLUMN")] = None,
    weights: Annotated[str | None, _text("Each row's precision, or its likelihood's weight.", "COLUMN")] = None,
    frequencies: Annotated[str | None, _text("How many times each row counts.", "COLUMN")] = None,
    trials: Annotated[str | None, _text("Binomial trials.", "COLUMN")] = None,
    noise_formula: Annotated[str | None, _text("A right-hand side for the log of sigma or phi.", "TEXT")] = None,
    noise_offset: Annotated[str | None, _text("Added to that predictor.", "COLUMN")] = None,
    zero_formula: Annotated[str | None, _text("A right-hand side for the logit of an extra zero.", "TEXT")] = None,
    graph: Annotated[list[str] | None, _text("The file of a graph that the formula names.", "NAME=FILE")] = None,
    hyperparameters: Annotated[Treatment | None, typer.Option(help="By default they are optimised.")] = None,
    threads: Threads = None,
    encoding: Encoding = "utf-8-sig",
    date_format: DateFormat = None,
) -> None:
    """Fit a document's model or a formula to a table, print the summary and write the results."""
    options: dict[str, Any] = {
        "family": family,
        "link": link,
        "offset": offset,
        "weights": weights,
        "frequencies": frequencies,
        "trials": trials,
        "noise_formula": noise_formula,
        "noise_offset": noise_offset,
        "zero_formula": zero_formula,
        "hyperparameters": hyperparameters and hyperparameters.value,
    }
    if len(files) != (2 if formula is None else 1):
        raise typer.BadParameter("give a document and a table, or --formula and a table.")
    if formula is None:
        for option in (key for key, value in (options | {"graph": graph}).items() if value is not None):
            raise typer.BadParameter(f"--{option.replace('_', '-')} goes with --formula; a document has its own keys.")
    graphs = _graph_files(graph or [])

    from nestla.documents.formula import FormulaModel
    from nestla.documents.models import columns_read
    from nestla.documents.pipeline import Pipeline
    from nestla.files.atomic import require_new
    from nestla.files.graphs import load_graph_file
    from nestla.files.tables import read_table

    with _plain_messages():
        require_new(output)
        if formula is None:
            pipeline = Pipeline.from_yaml(files[0])
        else:
            options |= {"formula": formula, "hyperparameters": options["hyperparameters"] or "optimize"}
            loaded = {name: load_graph_file(path) for name, path in graphs.items()}
            pipeline = Pipeline(FormulaModel(options | {"graphs": loaded}), options | {"graphs": graphs})
        frame = read_table(files[-1], columns_read(pipeline.model), encoding, date_format)
        model = pipeline.run(frame, output, threads=threads)
    typer.echo(
        f"{model.summary()}\n\nengine={model._fit.engine} log_marginal_likelihood={model.log_marginal_likelihood:.6f}"
    )


@app.command()
def predict(
    model: Saved,
    data: Data,
    output: Annotated[Path | None, _text("A new CSV file. By default the predictions are printed.", "FILE")] = None,
    keep: Annotated[list[str] | None, _text("A column to copy beside the predictions.", "COLUMN")] = None,
    encoding: Encoding = "utf-8-sig",
    date_format: DateFormat = None,
) -> None:
    """Predict the rows of a table from a saved model, as CSV."""
    from nestla.data.table import Table
    from nestla.files.atomic import require_new, staged
    from nestla.files.predictions import as_csv, predicted

    with _plain_messages():
        if output is not None:
            require_new(output)
        fitted, frame = _open(model, data, encoding, date_format)
        Table.read(frame, keep or [])  # which names a column that is not there
        content = as_csv(frame, keep or [], predicted(fitted, frame))
        if output is None:
            typer.echo(content, nl=False)
        else:
            with staged(output) as draft:
                draft.write_bytes(content)


@app.command()
def sample(
    model: Saved,
    data: Data,
    output: Annotated[Path, _text("A new .npz file for the draws.", "FILE")],
    samples: Annotated[int | None, typer.Option(help="Kept draws per chain.", min=1)] = None,
    warmup: Annotated[int | None, typer.Option(help="Discarded iterations per chain.", min=0)] = None,
    chains: Annotated[int | None, typer.Option(help="2 or 4 by default.", min=1)] = None,
    seed: Annotated[int | None, typer.Option(help="42 by default.", min=0)] = None,
    threads: Threads = None,
    encoding: Encoding = "utf-8-sig",
    date_format: DateFormat = None,
) -> None:
    """Draw from a saved model's posterior given its table, print the summary and save the draws."""
    from nestla.files.atomic import require_new

    if output.suffix != ".npz":
        raise typer.BadParameter("the name of --output must end in .npz.")
    with _plain_messages():
        require_new(output)
        fitted, frame = _open(model, data, encoding, date_format)
        draws = fitted.sample(frame, samples=samples, warmup=warmup, chains=chains, seed=seed, threads=threads)
        draws.save(output)
    typer.echo(str(draws.summary()))


@app.command()
def compare(
    config: Annotated[Path, typer.Argument(help="An experiment document.", metavar="CONFIG")],
    data: Data,
    output: Directory,
    encoding: Encoding = "utf-8-sig",
    date_format: DateFormat = None,
) -> None:
    """Compare models by their forecasts, print the metrics and write the results."""
    from nestla.experiments.experiment import Experiment
    from nestla.files.tables import read_table

    with _plain_messages():
        experiment = Experiment.from_yaml(config)
        comparison = experiment.compare(read_table(data, experiment.columns(), encoding, date_format), output)
    metrics = comparison.metrics.astype({"horizon": "string"}).fillna({"horizon": "all"})
    typer.echo(metrics.to_string(index=False, float_format="{:.4g}".format) + "\n")
    for name, reasons in comparison.decision["reasons"].items():
        typer.echo(f"'{name}' is not eligible. {' '.join(reasons)}")
    typer.echo(f"selected={comparison.selected} candidates={len(comparison.candidates)}")


def _graph_files(options: list[str]) -> dict[str, str]:
    files = {name: path for name, _, path in (option.partition("=") for option in options) if name and path}
    if len(files) < len(options):
        raise typer.BadParameter("each --graph needs a name of its own and a file, as in --graph map=regions.json.")
    return files


def _open(model: Path, data: Path, encoding: str, date_format: str | None) -> tuple[Any, Any]:
    """A saved model, and a table whose columns are typed for it."""
    from nestla.documents.models import columns_of_fit
    from nestla.files.tables import read_table
    from nestla.loading import load

    fitted = load(model)
    return fitted, read_table(data, columns_of_fit(fitted), encoding, date_format)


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
