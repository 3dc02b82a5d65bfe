"""The command `nestla fit`, which takes its options from the signature of `nestla.fit`."""

from pathlib import Path
from typing import Annotated, Any
from unicodedata import normalize

import typer

from nestla.app.documents.formula import KEYWORDS, FormulaModel, Keyword
from nestla.app.documents.joint import JointFormulas
from nestla.app.documents.matrices import load_matrix_file
from nestla.app.documents.models import Pipeline
from nestla.app.inputs import training_table
from nestla.app.options import (
    TABLES_HELP,
    Directory,
    Threads,
    as_usage,
    files_by_submodel,
    gathered,
    new_app,
    option,
    plain_messages,
    reading_options,
    reads_a_table,
)
from nestla.data.files.atomic import require_new
from nestla.data.files.cells import Reading
from nestla.data.files.graphs import load_graph_file
from nestla.engines.fitting.integrating import choose_strategy

app = new_app()
_USAGE = "give a document and a table, or --formula and a table."


def _flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def _as_option(name: str, keyword: Keyword) -> Any:
    description = keyword.description.replace("`", "").replace('"', "")
    metavar = {str: "TEXT", float: "NUMBER"}.get(keyword.kind)
    return Annotated[
        keyword.kind | None, typer.Option(_flag(name), help=description, metavar=metavar, show_default=False)
    ]


@app.command()
@reads_a_table
@gathered("keywords", {name: _as_option(name, keyword) for name, keyword in KEYWORDS.items()})
def fit(
    files: Annotated[
        list[Path],
        typer.Argument(help=f"A YAML document, unless --formula is given, and {TABLES_HELP}", metavar="[CONFIG] DATA"),
    ],
    output: Directory,
    formula: Annotated[str | None, option("For example 'y ~ s(age) + (1|site)'.", "TEXT")] = None,
    graph: Annotated[list[str] | None, option("The file of a graph that the formula names.", "NAME=FILE")] = None,
    matrix: Annotated[
        list[str] | None, option("The file of a matrix or a pedigree for related().", "NAME=FILE")
    ] = None,
    formulas: Annotated[list[str] | None, option("A parameter's predictor, as in 'skew=s(age)'.", "NAME=TEXT")] = None,
    truncation: Annotated[
        str | None, option("Only LOW < y <= HIGH was seen. Each is a number, a column or empty.", "LOW,HIGH")
    ] = None,
    threads: Threads = None,
    *,
    keywords: dict[str, Any],
    reading: dict[str, Any],
) -> None:
    """Fit a document's model or a formula to a table, print the summary and write the results."""
    tables = files[formula is None :]
    if not tables or (formula is not None and len(tables) > 1):
        raise typer.BadParameter(_USAGE)
    keywords |= {"formulas": _named(formulas, "formulas", "skew=age")} if formulas else {}
    keywords |= {"truncation": list(map(_limit, truncation.split(",")))} if truncation else {}
    if formula is None:
        for name in [*keywords, *["graph"] * bool(graph), *["matrix"] * bool(matrix)]:
            raise typer.BadParameter(f"{_flag(name)} goes with --formula; a document has its own keys.")
    graphs = _named(graph or [], "graph", "map=regions.json")
    matrices = _named(matrix or [], "matrix", "A=pedigree.csv")
    with as_usage("--hyperparameters"):
        choose_strategy(keywords.get("hyperparameters", "optimize"))
    with plain_messages():
        require_new(output)
        if formula is None:
            pipeline = Pipeline.from_yaml(files[0])
        else:
            given = {"formula": formula, "hyperparameters": "optimize"} | keywords
            given = {key: normalize("NFC", value) if isinstance(value, str) else value for key, value in given.items()}
            loaded = {name: load_graph_file(path) for name, path in graphs.items()}
            known = {name: load_matrix_file(path) for name, path in matrices.items()}
            paths = {"graphs": graphs} | ({"matrices": matrices} if matrices else {})
            pipeline = Pipeline(FormulaModel(given | {"graphs": loaded, "matrices": known}), given | paths)
        frames, readings = _read(tables, pipeline, reading_options(reading))
        model = pipeline._run(frames, output, threads, readings)
    typer.echo(
        f"{model.summary()}\n\nengine={model._fit.engine} log_marginal_likelihood={model.log_marginal_likelihood:.6f}"
    )


def _read(files: list[Path], pipeline: Pipeline, options: dict[str, Any]) -> tuple[Any, dict[str, Reading]]:
    """Return the table to fit, or that of each submodel, and how each was read."""
    if isinstance(model := pipeline.model, JointFormulas):
        named = files_by_submodel(files, model.formulas)
        found = {name: training_table(path, model.formulas[name], options) for name, path in named.items()}
        return {name: frame for name, (frame, _) in found.items()}, {name: how for name, (_, how) in found.items()}
    if len(files) > 1:
        raise typer.BadParameter(_USAGE)
    frame, how = training_table(files[0], model, options)
    return frame, {"": how}


def _named(options: list[str], flag: str, example: str) -> dict[str, str]:
    values = {name: value for name, _, value in (option.partition("=") for option in options) if name and value}
    if len(values) < len(options):
        raise typer.BadParameter(f"each --{flag} needs a name of its own and a value, as in --{flag} {example}.")
    return values


def _limit(text: str) -> float | str | None:
    try:
        return float(text)
    except ValueError:
        return text.strip() or None
