"""Model documents, and the run documents that fit one and write a directory of results."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from nestla.app.documents.formula import FormulaModel, read_formula_model
from nestla.app.documents.joint import JointFormulas, read_joint_formulas
from nestla.app.documents.reader import DocumentSection
from nestla.app.documents.vocabulary import read_effect, read_family, read_priors, with_defaults
from nestla.app.runs.directory import write_joint_run, write_run
from nestla.arguments import as_path
from nestla.data.files.atomic import require_new
from nestla.data.files.cells import Reading
from nestla.families import FAMILIES
from nestla.families.base import Family
from nestla.frontend.lgm import LGM
from nestla.numerics.runtime.threads import running
from nestla.results.declarative import Result
from nestla.results.joint import JointModel
from nestla.results.model import Model
from nestla.terms import Fixed
from nestla.terms.base import Predictor

PREDICTOR_KEYS = ("fixed", "fixed_prior_precision", "effects")


class IntegratedLGM(LGM):
    """An `LGM` that integrates over its hyperparameters by default, as `hyperparameters: integrate` asks."""

    def fit(
        self, frame: Any, engine: str | None = None, *, hyperparameters: str = "integrate", **options: Any
    ) -> Result:
        return super().fit(frame, engine, hyperparameters=hyperparameters, **options)


def load_model(path: str | PathLike[str]) -> LGM | FormulaModel | JointFormulas:
    """Return the model that a YAML document describes. Call its `fit` with a table, or with one for each submodel."""
    return read_model(DocumentSection.read(path))[0]


def read_model(document: DocumentSection) -> tuple[LGM | FormulaModel | JointFormulas, dict[str, Any]]:
    """Return the model of a model or run document, and the document with its defaults filled in."""
    if "submodels" in document or "formula" in document:
        read = read_joint_formulas if "submodels" in document else read_formula_model
        return read(document), {"hyperparameters": "optimize"} | document.content
    if "schema_version" in document or "model" in document:
        require_version(document, 1, "run")
        document.expect(["schema_version", "data", "model"], ["hyperparameters", "priors"])
        data = document.section("data").expect(["time", "response"], ["panel"])
        model, resolved = read_run_model(document, data, document.section("model"))
        filled = {"model": resolved}
    else:
        document.expect(
            ["response", "likelihood", "predictor"],
            ["offset", "correlation", "known_sd", "data", "hyperparameters", "priors", "formula"],
        )
        data = document.section("data").expect([], ["panel", "time"])
        predictor = document.section("predictor").expect([], PREDICTOR_KEYS)
        columns = {key: document.get(key, str) for key in ("response", "offset", "correlation", "known_sd")}
        model, resolved = _assemble(document, data, predictor, read_family(document), columns)
        filled = {"predictor": resolved, "likelihood": _resolved_family(document, model)}
    filled["data"] = data.content | {"panel": list(model.panel)}
    return model, {"hyperparameters": "optimize"} | document.content | filled


def require_version(document: DocumentSection, version: int, kind: str) -> None:
    if document.get("schema_version", int) != version:
        raise document.error(f"{kind} documents need 'schema_version: {version}' (a run has 1, and an experiment 2).")


def read_run_model(
    document: DocumentSection, data: DocumentSection, section: DocumentSection
) -> tuple[LGM, dict[str, Any]]:
    section.expect([], [*PREDICTOR_KEYS, "likelihood", "sigma", "offset"])
    beside = {"sigma": section.content["sigma"]} if "sigma" in section else {}
    columns = {"response": data.get("response", str), "offset": section.get("offset", str)}
    model, resolved = _assemble(document, data, section, read_family(section, **beside), columns)
    family = {key: value for key, value in _resolved_family(section, model).items() if key not in beside}
    return model, resolved | {"likelihood": family}


def _assemble(
    document: DocumentSection,
    data: DocumentSection,
    predictor: DocumentSection,
    family: Family,
    columns: dict[str, Any],
) -> tuple[LGM, dict[str, Any]]:
    """Return the model that these sections describe, and the predictor's section with its defaults filled in."""
    is_integrated = document.word("hyperparameters", "optimize", "integrate") == "integrate"
    formula, precision = str(predictor.get("fixed", (str, int), "1")), predictor.get("fixed_prior_precision", float)
    sections = predictor.sections("effects")
    effects = [read_effect(section) for section in sections]
    keys = {"panel": data.get("panel", (list, str), ()), "time": data.get("time", str)}
    keys["priors"] = read_priors(document) or None
    with predictor.blamed():
        summed = Predictor((Fixed(formula, precision), *effects))
    with document.blamed():
        model = (IntegratedLGM if is_integrated else LGM)(likelihood=family, predictor=summed, **columns, **keys)
    filled = [with_defaults(section.content, effect) for section, effect in zip(sections, effects, strict=True)]
    return model, predictor.content | {"fixed": formula, "fixed_prior_precision": precision, "effects": filled}


def _resolved_family(parent: DocumentSection, model: LGM) -> dict[str, Any]:
    given = parent.content.get("likelihood")
    content = given if isinstance(given, dict) else {"family": given or model.likelihood.key}
    return with_defaults(content, model.likelihood)


@dataclass(frozen=True)
class Pipeline:
    """A model, with the configuration that is recorded in the directory of each of its runs."""

    model: LGM | FormulaModel | JointFormulas
    config: dict[str, Any]

    @classmethod
    def from_yaml(cls, path: str | PathLike[str]) -> "Pipeline":
        """Read a run document or a model document."""
        return cls(*read_model(DocumentSection.read(path)))

    def run(
        self, frame: Any, output: str | PathLike[str], *, threads: int | None = None
    ) -> Model | Result | JointModel:
        """Fit the model, and write the results to the new directory `output`."""
        return self._run(frame, output, threads, {})

    def _run(
        self, frame: Any, output: str | PathLike[str], threads: int | None, readings: Mapping[str, Reading]
    ) -> Model | Result | JointModel:
        """Do what `run` does, and save with the model how each table was read. A single response has an empty name."""
        require_new(as_path(output))
        if isinstance(self.model, JointFormulas):
            joint = self.model.fit(tables := self.model._by_name(frame), threads=threads)
            for name, reading in readings.items():
                joint[name]._fit.reading = reading
            with running(threads):
                write_joint_run(as_path(output), joint, tables, self.config)
            return joint
        result, config = self.model.fit(frame, threads=threads), self.config
        family, result._fit.reading = result._fit.family, readings.get("")
        if isinstance(self.model, FormulaModel) and "likelihood" not in config and type(family) in FAMILIES:
            config = {"family": family.key, "link": family.link} | config
        with running(threads):
            write_run(as_path(output), result, frame, config, self.model._keys)
        return result
