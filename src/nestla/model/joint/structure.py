"""The layout of a joint model, in which a term that submodels share has one block."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace

import numpy as np

from nestla.formula.tree import name as column
from nestla.model.description import Description
from nestla.model.joint.embedding import Embedding, Multiplied
from nestla.model.joint.response import JointResponse
from nestla.model.layout import Placed
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, Ints, require
from nestla.terms.base import Block
from nestla.terms.shared.copy import CopyBlock
from nestla.terms.shared.tagged import MemberBlock

# A joint model's block is known by its submodel and its name there, or by None and its tag.
_Key = tuple[str | None, str]


def prefix_of(submodel: str) -> str:
    """Return what starts a submodel's names in the joint model. A model that `fit` was given has an empty name."""
    return submodel and f"{submodel}:"


class JointStructure(Structure):
    """It follows from the submodels' own structures. It encodes no rows, and has an `Embedding` for each of them."""

    def __init__(self, submodels: Mapping[str, Structure], priors: Mapping[str, object]) -> None:
        """Lay out the submodels. `priors` are those that the user gave for correlations between them."""
        self.submodels, first = dict(submodels), next(iter(submodels.values()))
        blocks, multipliers, units = dict[_Key, tuple[int, Block]](), [], list[float]()
        for name, own in submodels.items():
            for block, k, _, _ in own.blocks:
                if isinstance(block, CopyBlock):
                    multipliers.append(replace(block.multiplier, name=prefix_of(name) + block.name))
                elif isinstance(block, MemberBlock):
                    blocks.setdefault((None, block.tag), (len(units) + k, block.whole))
                else:
                    blocks[name, block.name] = len(units) + k, _prefixed(prefix_of(name), block)
            units += own.predictor_units
        response = JointResponse({prefix_of(name): own.response for name, own in submodels.items()}, multipliers)
        estimation = {name: getattr(first.description, name) for name in ("is_integrated", "is_corrected", "estimator")}
        description = Description(column("joint"), response.family, (), priors=priors, **estimation)
        super().__init__(description, response, list(blocks.values()), units, first.vague_sd)
        self._by_key = dict(zip(blocks, self.blocks, strict=True))
        self.tagged = [placed for (owner, _), placed in self._by_key.items() if owner is None]
        for placed in self.tagged:
            self.units[placed.coefficients] = 1
        self.embeddings = {name: self._embedding(name, own) for name, own in submodels.items()}

    @property
    def by_predictor(self) -> list[tuple[Placed, Ints | slice]]:
        found, before = list[tuple[Placed, Ints | slice]](), 0
        for name, own in self.submodels.items():
            found += [
                (
                    placed._replace(predictor=before + placed.predictor),
                    self.embeddings[name].places[placed.coefficients],
                )
                for placed in own.blocks
                if not placed.block.is_copy
            ]
            before += own.response.predictors
        return found

    def block_of(self, submodel: str, block: Block) -> Placed:
        """Return the joint model's block that holds the coefficients of one of a submodel's."""
        if isinstance(block, CopyBlock):
            return self.block_of(block.term.source, block.original)
        return self._by_key[(None, block.tag) if isinstance(block, MemberBlock) else (submodel, block.name)]

    def _embedding(self, name: str, own: Structure) -> Embedding:
        numbers = {parameter.name: j for j, parameter in enumerate(self.parameters)}
        parameters, copies = [numbers[prefix_of(name) + p.name] for p in own.response.parameters], []
        places, factors = np.empty(own.columns.size, dtype=np.int64), np.ones(own.columns.size)
        for index, (block, _, coefficients, _) in enumerate(own.blocks):
            whole = self.block_of(name, block)
            if isinstance(block, CopyBlock):
                parameters.append(numbers[prefix_of(name) + block.name])
                copies.append(Multiplied(index, coefficients, parameters[-1], block.multiplier.is_free))
            within, factors[coefficients] = _place_within(block, whole.block)
            places[coefficients] = whole.coefficients.start + within
            parameters += range(whole.parameters.start, whole.parameters.stop)
        require(len(parameters) == len(own.parameters), "the submodels disagree about a term that they share")
        return Embedding(self.columns.size, places, factors, np.array(parameters, dtype=np.int64), copies)


def _place_within(block: Block, whole: Block) -> tuple[Ints, Floats | float]:
    """Return the positions of a submodel's coefficients in the joint model's block, and their constant factor."""
    if isinstance(block, CopyBlock):
        within, factor = _place_within(block.original, whole)
        return within, factor * block.multiplier.scale.natural(1.0)
    source = block.whole if isinstance(block, MemberBlock) else block
    require(source.size == whole.size, "the submodels disagree about a term that they share")
    return (block.places, block.unit) if isinstance(block, MemberBlock) else (np.arange(block.size), 1.0)


def _prefixed(prefix: str, block: Block) -> Block:
    renamed = copy(block)
    renamed.name = prefix + block.name
    renamed.parameters = tuple(replace(parameter, name=prefix + parameter.name) for parameter in block.parameters)
    return renamed
