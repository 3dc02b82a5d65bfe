"""Opening saved files."""

from nestla.results.declarative import Result, result_class
from nestla.results.joint import JointModel
from nestla.results.model import Model
from nestla.results.posterior.samples import PosteriorSamples
from nestla.results.posterior.submodels import JointSamples
from nestla.storage.archive import PathLike, read_archive
from nestla.storage.joint import SavedJoint


def load(path: PathLike | bytes) -> Model | JointModel | Result:
    """Open a saved model, joint model or declarative result, from a file or its bytes. It can run no code.

    A file that is damaged or edited is refused with `ConfigurationError`, as is one that breaks the schema or comes
    from a newer format. The checksum is no signature: a forged file that keeps to the schema can hold any numbers.
    """
    saved = read_archive(path, "model")
    if isinstance(saved, SavedJoint):
        return JointModel._of(saved)
    return Model._of(saved) if saved.formula else result_class(saved.fit)(saved.fit)


def load_posterior(path: PathLike) -> PosteriorSamples:
    """Open saved draws, with the model that predicts from them."""
    draws = PosteriorSamples.load(path)
    fit = draws._fit
    return JointSamples._of_whole(draws) if fit and fit.joint and fit is fit.joint.whole else draws
