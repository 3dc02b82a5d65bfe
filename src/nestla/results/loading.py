"""Opening saved files."""

from typing import Any

from nestla.engines.fitting.detached import restore_fit
from nestla.results.declarative import Result, result_class
from nestla.results.model import Model
from nestla.results.posterior.samples import PosteriorSamples
from nestla.storage.archive import PathLike, read_archive


def load(path: PathLike | bytes) -> Model | Result:
    """Open a saved `Model` or declarative result, from a file or its bytes. Nothing in it can run code."""
    return read_archive(path, "model", _restore)


def load_posterior(path: PathLike) -> PosteriorSamples:
    """Open saved draws, with the model that predicts from them."""
    return PosteriorSamples.load(path)


def _restore(content: dict[str, Any]) -> Model | Result:
    fit = restore_fit(content["fit"])
    return Model(fit, **content["formula"]) if "formula" in content else result_class(fit)(fit)
