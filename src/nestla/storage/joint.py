"""A saved joint model: each submodel's specification, learned state and sums, and the posterior of them all."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.submodels import JointFit, Share, SubmodelFit
from nestla.model.joint.problem import joined
from nestla.model.joint.structure import JointStructure
from nestla.model.problem import System
from nestla.numerics.arrays import require
from nestla.storage.model import (
    COMPONENT,
    FORMULA,
    MODEL,
    POSTERIOR,
    REPORT,
    SPARSITY,
    SavedModel,
    peak,
    read_aliasing,
    read_fit,
    read_record,
    read_totals,
)
from nestla.storage.ordering import TermOrder
from nestla.storage.schema import TEXT, Either, Fields, Named, Record, itself, section
from nestla.storage.structure import LEARNED_STATE, SPECIFICATION, read_structure
from nestla.storage.values import PRIOR, SETTING


class SavedJoint(NamedTuple):
    """`fit` is the whole fit. `models` holds the submodels that have a formula and notes to save."""

    fit: Fit
    models: Mapping[str, SavedModel]


def _submodels(saved: SavedModel | SavedJoint) -> dict[str, SavedModel]:
    models = saved.models if isinstance(saved, SavedJoint) else {_chosen(saved): saved}
    return {name: models.get(name) or SavedModel(fit) for name, fit in saved.fit.joint.submodels.items()}


def _chosen(saved: SavedModel | SavedJoint) -> Any:
    return saved.fit.name if isinstance(saved.fit, SubmodelFit) else None


_SUBMODEL = section(
    "submodel",
    "Its `sums` are those of its own rows, in its own coefficients, which for a copy include the multiplier.",
    formula=(FORMULA | None)(lambda saved: saved.formula),
    specification=SPECIFICATION(lambda saved: saved.fit.structure),
    learned_state=LEARNED_STATE(lambda saved: saved.fit),
    sums=COMPONENT(lambda saved: peak(saved.fit)),
    sparsity=SPARSITY(lambda saved: TermOrder(saved.fit.structure).sparsity(saved.fit.problem.pattern)),
    report=REPORT(itself),
)


def _share(name: str, f: Fields) -> Share:
    require(f["specification"]["submodel"] == name, "a submodel has two names")
    structure, learned = read_structure(f["specification"], f["learned_state"]), f["learned_state"]
    pattern, [quadratic] = TermOrder(structure).quadratics(f["sparsity"], [f["sums"].sums])
    system = System(structure, pattern, read_aliasing(structure, learned), read_totals(f["report"]))
    return Share(system, quadratic, read_record(structure, learned, f["report"]))


def _read_joint(f: Fields) -> SavedModel | SavedJoint:
    shares = {name: _share(name, own) for name, own in f["submodels"].items()}
    systems = {name: share.system for name, share in shares.items()}
    structure = JointStructure({name: system.structure for name, system in systems.items()}, f["priors"])
    learned: Fields = {"columns": (), "time_zones": {}, "reading": None}
    whole = read_fit(structure, joined(structure, systems)[0], learned, f["posterior"], f["report"])
    for name, system in systems.items():
        rows, cols = structure.embeddings[name].entries_of(system.pattern)
        pattern = whole.problem.pattern
        both = pattern.holding(pattern.sparse_size, 0, np.append(pattern.rows, rows), np.append(pattern.cols, cols))
        require(both.rows.size == pattern.rows.size, "a submodel's information has entries that the whole lacks")
    models = {}
    for name, fit in JointFit(whole, shares).submodels.items():
        own = f["submodels"][name]
        fit.deviance, fit.reading = own["report"]["deviance"], own["learned_state"]["reading"]
        models[name] = SavedModel(fit, own["formula"], own["report"]["notes"])
    return SavedJoint(whole, models) if f["chosen"] is None else models[f["chosen"]]


_JOINT_MODEL = Record(
    "joint_model",
    lambda saved: saved is not None and saved.fit.joint is not None,
    _read_joint,
    "Its coefficients are those of each submodel's terms in turn, without the copies, and with all the effects of a "
    "tag at its first term. Its hyperparameters have their submodel's name and a colon in front. `priors` are those "
    "between submodels. If one is `chosen`, the file opens as that. A single response with tags has an empty name.",
    submodels=Named(_SUBMODEL)(_submodels),
    priors=Named(SETTING | PRIOR | None)(lambda saved: saved.fit.joint.structure.description.priors),
    posterior=POSTERIOR(lambda saved: saved.fit.joint.whole),
    report=REPORT(lambda saved: SavedModel(saved.fit.joint.whole)),
    chosen=(TEXT | None)(_chosen),
)
ANY_MODEL = Either(_JOINT_MODEL, MODEL, name="model")
