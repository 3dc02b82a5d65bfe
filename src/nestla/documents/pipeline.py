"""One fit, from a document to a directory of results."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

from nestla.arguments import as_path
from nestla.documents.formula import FormulaModel
from nestla.documents.models import read_model
from nestla.documents.section import Section
from nestla.families import FAMILIES
from nestla.files.atomic import require_new
from nestla.lgm import LGM
from nestla.results.declarative import Result
from nestla.results.model import Model
from nestla.runs.directory import write_run
from nestla.runtime.threads import running


@dataclass(frozen=True)
class Pipeline:
    """A model, and the `config` that its runs record."""

    model: LGM | FormulaModel
    config: dict[str, Any]

    @classmethod
    def from_yaml(cls, path: str | PathLike[str]) -> "Pipeline":
        """Read a run document or a model document."""
        return cls(*read_model(Section.read(path)))

    def run(self, frame: Any, output: str | PathLike[str], *, threads: int | None = None) -> Model | Result:
        """Fit the model, and write the results to the new directory `output`."""
        require_new(as_path(output))
        result, config = self.model.fit(frame, threads=threads), self.config
        family = result._fit.family
        if isinstance(self.model, FormulaModel) and "likelihood" not in config and type(family) in FAMILIES:
            config = {"family": family.key, "link": family.link} | config
        with running(threads):
            write_run(as_path(output), result, frame, config, self.model._keys)
        return result
