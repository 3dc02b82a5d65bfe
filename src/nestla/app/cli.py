"""The command line. Commands import what they need, so that `--help` is quick."""

import atexit
import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from nestla import __version__
from nestla.app.options import (
    TABLES_HELP,
    Data,
    Directory,
    Threads,
    as_usage,
    files_by_submodel,
    new_app,
    option,
    plain_messages,
    reading_options,
    reads_a_table,
)
from nestla.arguments import check_number
from nestla.errors import ConfigurationError, listing

app = new_app()

Saved = Annotated[Path, typer.Argument(help="A saved model, or the directory of a run.", metavar="MODEL")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"nestla {__version__}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def main(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Bayesian additive, mixed, spatial and survival models."""
    atexit.register(gc.freeze)  # This saves the half second that Python spends collecting garbage at exit.


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def fit(context: typer.Context) -> None:
    """Fit a document's model or a formula to a table."""
    # The options come from the signature of `nestla.fit`, so they are parsed only after that slow import.
    from nestla.app import fit_command

    fit_command.app(context.args, prog_name=context.command_path)


@app.command()
@reads_a_table
def predict(
    model: Saved,
    data: Data,
    output: Annotated[Path | None, option("A new CSV file. By default the predictions are printed.", "FILE")] = None,
    keep: Annotated[list[str] | None, option("A column to copy beside the predictions.", "COLUMN")] = None,
    interval: Annotated[float, typer.Option(help="The level of a formula's intervals.", metavar="LEVEL")] = 0.95,
    times: Annotated[str | None, option("Predict survival curves at these times, as in 30,365.", "LIST")] = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Predict a table's rows from a saved model, as CSV."""
    from nestla.app.inputs import new_table
    from nestla.app.runs.predictions import as_csv, predicted
    from nestla.data.files.atomic import require_new, staged
    from nestla.data.table import Table
    from nestla.numerics.runtime.threads import running

    with as_usage("--interval"):
        check_number(interval, "interval", 0, 1)
    try:
        moments = [float(time) for time in times.split(",")] if times else []
    except ValueError:
        raise typer.BadParameter("--times takes numbers with commas between them, as in 30,365.") from None
    with plain_messages():
        if output is not None:
            require_new(output)
        if isinstance(fitted := _open(model), Mapping):
            raise ConfigurationError(f"'{model}' is a joint model. Give the directory of one of {listing(fitted)}.")
        frame = new_table(data, fitted, reading_options(reading))
        Table.read(frame, keep or [])  # This raises if a column to keep is absent.
        with running(None):
            content = as_csv(frame, keep or [], predicted(fitted, frame, interval, moments))
        if output is not None:
            with staged(output) as draft:
                draft.write_bytes(content)
    if output is None:
        typer.echo(content, nl=False)


@app.command()
@reads_a_table
def sample(
    model: Saved,
    data: Annotated[list[Path], typer.Argument(help=f"The file of {TABLES_HELP}", metavar="DATA")],
    output: Annotated[Path, option("A new .npz file for the draws.", "FILE")],
    samples: Annotated[int | None, typer.Option(help="Kept draws per chain.", min=1)] = None,
    warmup: Annotated[int | None, typer.Option(help="Discarded iterations per chain.", min=0)] = None,
    chains: Annotated[int | None, typer.Option(help="2 or 4 by default.", min=1)] = None,
    seed: Annotated[int | None, typer.Option(help="42 by default.", min=0)] = None,
    threads: Threads = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Draw from a saved model's posterior, given the table that it was fitted to."""
    from nestla.app.inputs import new_table
    from nestla.data.files.atomic import require_new

    if output.suffix != ".npz":
        raise typer.BadParameter("the name of --output must end in .npz.")
    with plain_messages():
        require_new(output)
        fitted, options = _open(model), reading_options(reading)
        if isinstance(fitted, Mapping):
            files = files_by_submodel(data, fitted.keys())
            rows: Any = {name: new_table(path, fitted[name], options) for name, path in files.items()}
        elif len(data) == 1:
            rows = new_table(data[0], fitted, options)
        else:
            raise typer.BadParameter("only a joint model takes several tables.")
        draws = fitted.sample(rows, samples=samples, warmup=warmup, chains=chains, seed=seed, threads=threads)
        draws.save(output)
    typer.echo(str(draws.summary()))


@app.command()
@reads_a_table
def compare(
    config: Annotated[Path, typer.Argument(help="An experiment document.", metavar="CONFIG")],
    data: Data,
    output: Directory,
    *,
    reading: dict[str, Any],
) -> None:
    """Compare models by their forecasts."""
    from nestla.app.experiments.experiment import Experiment
    from nestla.data.files.cells import PLAIN, Reading
    from nestla.data.files.tables import read_table

    with plain_messages():
        experiment = Experiment.from_yaml(config)
        responses = {model.response: PLAIN for model in experiment.plan.candidates.values()}
        frame, _ = read_table(data, experiment.columns(), Reading(**reading_options(reading), notations=responses))
        comparison = experiment.compare(frame, output)
    metrics = comparison.metrics.astype({"horizon": "string"}).fillna({"horizon": "all"})
    typer.echo(metrics.to_string(index=False, float_format="{:.4g}".format) + "\n")
    for name, reasons in comparison.decision["reasons"].items():
        typer.echo(f"'{name}' is not eligible. {' '.join(reasons)}")
    typer.echo(f"selected={comparison.selected} candidates={len(comparison.candidates)}")


def _open(model: Path) -> Any:
    from nestla.results.loading import load

    return load(model / "model.npz" if model.is_dir() else model)
