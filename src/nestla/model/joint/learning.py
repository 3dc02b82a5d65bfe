"""Binds the terms of several submodels to their rows. A term that they share learns from the rows of all of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.data.column import Column
from nestla.data.stacking import stacked
from nestla.data.table import Table
from nestla.errors import ModelValidationError, concerning, listing
from nestla.formula.expressions import names_in
from nestla.formula.tree import Node
from nestla.formula.tree import name as column_named
from nestla.model.description import Description
from nestla.model.joint.structure import JointStructure, prefix_of
from nestla.model.learning import learn_response, structure_of
from nestla.model.structure import Structure
from nestla.parameters.parameter import Settings
from nestla.terms.base import Block, Term
from nestla.terms.shared.copy import Copy, CopyBlock
from nestla.terms.shared.tagged import Member, bind_members, tag_of
from nestla.terms.training import Training

_COUNTS = "`frequency`"  # No formula can spell a column with this name.


class Draft(NamedTuple):
    """A submodel before it is bound. `starts` are working values from a fit of it alone."""

    description: Description
    observed: Table
    starts: Mapping[str, float]
    settings: Settings


class _Use(NamedTuple):
    """A term, with the submodel and the number of the predictor that it is in."""

    submodel: str
    predictor: int
    term: Term


def tags_in(descriptions: Mapping[str, Description]) -> dict[str, list[_Use]]:
    """Return the terms that carry each tag. They must have one grouping, and be in different predictors."""
    tags = defaultdict(list)
    for use in _uses(descriptions):
        if tagged := tag_of(use.term):
            tags[tagged[0]].append(use)
    for tag, uses in tags.items():
        terms = listing(prefix_of(use.submodel) + use.term.name for use in uses)
        if len({tag_of(use.term) for use in uses}) > 1:
            raise ModelValidationError(
                f"{terms} have the tag '{tag}' but different groupings. Effects are correlated within one grouping, "
                "whose columns have the same names in every table. Give each grouping a tag of its own."
            )
        if len({use[:2] for use in uses}) < len(uses):
            raise ModelValidationError(
                f"Some of {terms} are in one formula. Write those as one term, as (1 + x|{tag}|g)."
            )
    return dict(tags)


def learn_joint_structure(drafts: Mapping[str, Draft], priors: Mapping[str, object]) -> JointStructure:
    """Return the joint model's structure. `priors` are those of the correlations between submodels."""
    binder, descriptions = _Binder(drafts), {key: draft.description for key, draft in drafts.items()}
    given = {prefix_of(key) + name: own for key, d in descriptions.items() for name, own in d.priors.items()}
    between = Settings({**given, **priors}, next(iter(descriptions.values())).is_integrated)
    for tag, uses in tags_in(descriptions).items():
        if len(uses) > 1:
            binder.bind_tag(uses, between)
        else:
            drafts[uses[0].submodel].settings.warnings.append(
                f"No other term has the tag '{tag}' of {uses[0].term.name}, so it is correlated with none."
            )
    binder.bind_copies()
    # A tag's hyperparameters were bound under the joint model's names, which the submodels must count as theirs.
    of_joint = Settings(priors)
    for name in between.known:
        of_joint.claim(name)
        for key in (key for key in drafts if name.startswith(prefix_of(key))):
            drafts[key].settings.claim(name.removeprefix(prefix_of(key)))
    structure = JointStructure({key: binder.structure_of(key) for key in drafts}, priors)
    for parameter in structure.parameters:
        of_joint.claim(parameter.name)
    of_joint.require_all_claimed()
    return structure


def _uses(descriptions: Mapping[str, Description]) -> list[_Use]:
    return [
        _Use(key, k, term)
        for key, description in descriptions.items()
        for k, predictor in enumerate(description.predictors)
        for term in predictor.terms
    ]


class _Binder:
    """Binds the shared terms first, and then each submodel around them."""

    def __init__(self, drafts: Mapping[str, Draft]) -> None:
        self._drafts, self._blocks = drafts, dict[tuple[str, str], Block]()
        self._uses = _uses({key: draft.description for key, draft in drafts.items()})
        self._copies = [(use, use.term) for use in self._uses if isinstance(use.term, Copy)]
        self._learned = {
            key: learn_response(description, observed, observed, starts, settings)
            for key, (description, observed, starts, settings) in drafts.items()
        }

    def bind_tag(self, uses: list[_Use], settings: Settings) -> None:
        members = [Member(prefix_of(u.submodel), u.term, self._shared_rows(u)) for u in uses]  # type: ignore[arg-type]
        readers = [reader for use in uses for reader in self._readers(use)]
        groups = self._on_rows_of(readers, members[0].term.group, replace(members[0].data, settings=settings))
        for use, block in zip(uses, bind_members(members, groups), strict=True):
            self._blocks[use.submodel, block.name] = block
        self._drafts[uses[0].submodel].settings.warnings += settings.warnings

    def bind_copies(self) -> None:
        originals = {(use.submodel, use.term.name): use for use in self._uses}
        for use, term in self._copies:
            if not (original := originals.get(key := (term.source, term.term.name))):
                raise ModelValidationError(
                    f"'{term.source}' has a {term.term.name} for each category, so {term.name} names no one term."
                )
            if key not in self._blocks:
                with concerning(term.source):
                    if (block := original.term.bind(self._shared_rows(original))) is None:
                        raise ModelValidationError(f"{term.term.name} has no coefficients, so it cannot be copied.")
                self._blocks[key] = block
            with concerning(use.submodel):
                self._blocks[use.submodel, term.name] = replace(term, term=original.term).bind_to(
                    self._blocks[key], self._training(original).unit, self._training(use)
                )

    def structure_of(self, key: str) -> Structure:
        own = [(use, self._blocks.get((key, use.term.name))) for use in self._uses if use.submodel == key]
        bound = {(use.predictor, block.name): block for use, block in own if block}
        # A term that has grown since its copy was written is saved as it now is.
        copies: dict[str, Term] = {b.name: b.term for b in bound.values() if isinstance(b, CopyBlock)}
        description = replace(self._drafts[key].description.with_terms(copies), submodel=key)
        with concerning(key):
            structure = structure_of(description, *self._learned[key], bound)
            self._drafts[key].settings.require_all_claimed()
        return structure

    def _training(self, use: _Use) -> Training:
        return self._learned[use.submodel][1][use.predictor]

    def _readers(self, use: _Use) -> list[str]:
        """Return the submodel that has a term, and then those that copy it."""
        copying = (
            own.submodel for own, term in self._copies if (term.source, term.term.name) == (use[0], use.term.name)
        )
        return [use.submodel, *copying]

    def _shared_rows(self, use: _Use) -> Training:
        return self._on_rows_of(self._readers(use), use.term.inputs, self._training(use))

    def _on_rows_of(self, submodels: Iterable[str], inputs: Iterable[Node], data: Training) -> Training:
        """Return `data` with the rows of some submodels together, in the columns that the `inputs` read."""
        drafts = {key: self._drafts[key] for key in submodels}
        tables = {key: draft.observed for key, draft in drafts.items()}
        rows = stacked(tables, (n for n in names_in(*inputs) if all(n in table.columns for table in tables.values())))
        if not any(draft.description.frequencies for draft in drafts.values()):
            return replace(data, observed=rows, with_targets=rows)
        each = [np.full(len(own), drafts[key].description.frequencies_in(own)) for key, own in tables.items()]
        counts = np.concatenate(each)
        column = Column(_COUNTS, "number", counts, np.zeros(counts.size, dtype=bool))
        rows = replace(rows, columns={**rows.columns, _COUNTS: column})
        return replace(data, observed=rows, with_targets=rows, frequencies=column_named(_COUNTS))
