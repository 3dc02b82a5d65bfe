"""Opening saved files."""

from nestla.results.declarative import Result, result_class
from nestla.results.model import Model
from nestla.results.posterior.samples import PosteriorSamples
from nestla.storage.archive import PathLike, read_archive


def load(path: PathLike | bytes) -> Model | Result:
    """Open a saved `Model` or declarative result, from a file or its bytes. Nothing in it can run code."""
    saved = read_archive(path, "model")
    return Model._of(saved) if saved.formula else result_class(saved.fit)(saved.fit)


def load_posterior(path: PathLike) -> PosteriorSamples:
    """Open saved draws, with the model that predicts from them."""
    return PosteriorSamples.load(path)
