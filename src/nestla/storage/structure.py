"""The first two parts of a saved model: its specification, and the state that it learned from the rows."""

from collections.abc import Iterator
from typing import Any

from nestla.engines.fitting.fit import Fit
from nestla.families.base import Moments
from nestla.formula.expressions import CONSTANTS, names_in
from nestla.formula.tree import PIECEWISE
from nestla.model.constraints import Equation
from nestla.model.description import Description, LinearPredictor
from nestla.model.estimator import DDFS, METHODS, Estimator
from nestla.model.response import Response
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, require
from nestla.storage.blocks import BLOCK
from nestla.storage.families import FAMILY
from nestla.storage.ordering import TermOrder
from nestla.storage.reading import READING
from nestla.storage.schema import (
    FLAG,
    INDICES,
    NUMBER,
    POSITIVE,
    POSITIVES,
    TEXT,
    VECTOR,
    Converted,
    Fields,
    ListOf,
    Named,
    Record,
    at,
    choice,
    itself,
    section,
)
from nestla.storage.terms import TERM
from nestla.storage.values import EXPRESSION, NAMES, OUTCOME, PARAMETERS, PRIOR, SETTING, ZONE
from nestla.terms.base import Block, Predictor, Term

_PREDICTOR = section(
    "predictor",
    "The first is the mean's. Each other gives the family's `parameter` of that name.",
    parameter=(TEXT | None)(lambda predictor: predictor.auxiliary),
    terms=ListOf(TERM)(lambda predictor: predictor.terms),
    offsets=ListOf(EXPRESSION)(lambda predictor: predictor.offsets),
)
_RESPONSE = section(
    "response",
    "Those parameters that are `absent` stay at the lower end of their range. With a `sampling_scale`, the weights "
    "are sampling weights, and are multiplied by it.",
    outcome=OUTCOME(lambda description: description.response),
    family=FAMILY(lambda description: description.family),
    predictors=ListOf(_PREDICTOR, 1)(lambda description: description.predictors),
    weights=(EXPRESSION | None)(lambda description: description.weights),
    frequencies=(EXPRESSION | None)(lambda description: description.frequencies),
    sampling_scale=(POSITIVE | None)(lambda description: description.sampling_scale, default=None),
    priors=Named(SETTING | PRIOR | None)(lambda description: description.priors),
    absent=NAMES(lambda description: sorted(description.vanished)),
)
_CONSTRAINT = Record(
    "constraint",
    Equation,
    lambda f: Equation.read((f["coefficients"], f["value"])),
    coefficients=Named(NUMBER)(lambda equation: dict(equation.coefficients)),
    value=NUMBER(lambda equation: equation.value),
)
_ESTIMATOR = Record(
    "estimator",
    Estimator,
    lambda f: Estimator(f["method"], f["ddf"], f["cluster"], f["robust"]),
    method=choice(*METHODS)(lambda estimator: estimator.method),
    ddf=choice(*DDFS)(lambda estimator: estimator.ddf),
    cluster=(EXPRESSION | None)(lambda estimator: estimator.cluster),
    robust=FLAG(lambda estimator: estimator.is_robust),
)
SPECIFICATION = section(
    "specification",
    "It has one response, and in a `joint_model` the name of its `submodel`. "
    "`vague_sd` is that of a coefficient with no other prior, in units of "
    "its predictor. With `corrected_errors`, standard errors allow for the hyperparameters' covariance.",
    responses=ListOf(_RESPONSE, 1)(lambda structure: [structure.description]),
    constraints=ListOf(_CONSTRAINT)(lambda structure: structure.description.constraints),
    integrated=FLAG(lambda structure: structure.description.is_integrated),
    corrected_errors=FLAG(lambda structure: structure.description.is_corrected),
    estimator=_ESTIMATOR(lambda structure: structure.description.estimator, default=Estimator()),
    submodel=(TEXT | None)(lambda structure: structure.description.submodel, default=None),
    vague_sd=POSITIVE(lambda structure: structure.vague_sd),
)


class _WithColumns(Converted):
    """A block, which is read together with the names of the columns in its expressions."""

    def build(self, plain: Any) -> Any:
        return super().build(plain), set(_columns_in(plain))


def _columns_in(plain: Any) -> Iterator[str]:
    if isinstance(plain, dict):
        if plain.get("operator") == "name":
            yield plain["value"]
        is_piecewise = plain.get("operator") == "call" and plain["value"] in PIECEWISE
        for item in plain["operands"][:1] if is_piecewise else plain.values():
            yield from _columns_in(item)
    elif isinstance(plain, list) and plain and isinstance(plain[0], dict):
        for item in plain:
            yield from _columns_in(item)


def _learned_predictors(structure: Structure) -> Iterator[tuple[float, list[Block | None]]]:
    """Yield each predictor's unit and blocks. The unit of one with no coefficients says nothing, and so is 1."""
    by_term = {(placed.predictor, placed.block.name): placed.block for placed in structure.blocks}
    for k, predictor in enumerate(structure.description.predictors):
        blocks = [by_term.get((k, term.name)) for term in predictor.terms]
        yield structure.predictor_units[k] if any(blocks) else 1.0, blocks


_LEARNED_PREDICTOR = section(
    "learned_predictor",
    "`unit` is its natural scale. `terms` follow the specification's, with null for one that had nothing to do.",
    unit=POSITIVE(lambda learned: learned[0]),
    terms=ListOf(_WithColumns(BLOCK, itself, itself) | None)(lambda learned: learned[1]),
)
_LEARNED_RESPONSE = section(
    "learned_response",
    "`hyperparameters` are the family's.",
    mean=NUMBER(lambda structure: structure.response.moments.mean),
    variance=POSITIVE(lambda structure: structure.response.moments.variance),
    mean_weight=POSITIVE(lambda structure: structure.response.moments.weight),
    hyperparameters=PARAMETERS(lambda structure: structure.response.parameters),
    predictors=ListOf(_LEARNED_PREDICTOR, 1)(_learned_predictors),
)


def _in_term_order(fit: Fit, values: Floats | None) -> Floats | None:
    return None if values is None else values[TermOrder(fit.structure).places]


LEARNED_STATE = section(
    "learned_state",
    "The `aliased` coefficients are held at zero. A new row can be predicted if it is orthogonal to `null_vector`. "
    "The variances of the vague prior are multiplied by `vague_inflation`.",
    responses=ListOf(_LEARNED_RESPONSE, 1)(lambda fit: [fit.structure]),
    columns=NAMES(lambda fit: fit.record.column_names),
    time_zones=Named(ZONE | None)(lambda fit: fit.record.zones),
    reading=(READING | None)(lambda fit: fit.reading, default=None),
    aliased=INDICES(lambda fit: TermOrder(fit.structure).ranks[fit.problem.aliasing.coefficients]),
    null_vector=(VECTOR | None)(lambda fit: _in_term_order(fit, fit.problem.aliasing.probe)),
    vague_inflation=(POSITIVES | None)(lambda fit: _in_term_order(fit, fit.problem.aliasing.inflation), default=None),
)


def read_structure(specification: Fields, learned: Fields) -> Structure:
    """Return the structure that the two sections describe, once they are known to agree."""
    require(len(specification["responses"]) == len(learned["responses"]) == 1, "this release reads one response")
    description, [own] = _description(specification), learned["responses"]
    needed = {*description.response_names, *description.covariate_names, *names_in(*description.family.inputs)}
    needed |= {*names_in(*description.family.dependence_inputs)}
    needed |= {*names_in(*filter(None, (description.weights, description.frequencies)))}
    require(needed <= {*learned["columns"], *CONSTANTS}, "the model reads a column that it was not fitted to")
    response = Response(description, Moments(own["mean"], own["variance"], own["mean_weight"]), own["hyperparameters"])
    blocks = [
        (k, _block(term, *block))
        for k, (predictor, state) in enumerate(zip(description.predictors, own["predictors"], strict=True))
        for term, block in zip(predictor.terms, state["terms"], strict=True)
        if block
    ]
    require(len({block.name for _, block in blocks}) == len(blocks), "two terms have one name")
    units = [state["unit"] for state in own["predictors"]]
    return Structure(description, response, blocks, units, specification["vague_sd"])


def _description(specification: Fields) -> Description:
    [f] = specification["responses"]
    predictors = []
    for own in f["predictors"]:
        terms = tuple(term(f["family"], f["outcome"]) if callable(term) else term for term in own["terms"])
        predictors.append(LinearPredictor(terms and Predictor(terms).effects, own["offsets"], own["parameter"]))
    return Description(
        f["outcome"],
        f["family"],
        tuple(predictors),
        weights=f["weights"],
        frequencies=f["frequencies"],
        sampling_scale=f["sampling_scale"],
        priors=f["priors"],
        is_integrated=specification["integrated"],
        vanished=frozenset(f["absent"]),
        constraints=specification["constraints"],
        is_corrected=specification["corrected_errors"],
        submodel=specification["submodel"],
        estimator=specification["estimator"],
    )


def _block(term: Term, of_term: Any, columns: set[str]) -> Block:
    with at(term.name):
        require(columns <= set(names_in(*term.inputs)), "it learned from a column that it does not read")
        block: Block = of_term(term)
        return block
