"""This module decides whether one model is a special case of another, and whether that case lies on a boundary."""

from collections.abc import Iterator

import numpy as np

from nestla.engines.laplace.newton import Subset, within
from nestla.formula.expressions import names_in
from nestla.model.problem import Chunk, Problem, totals
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats
from nestla.parameters.scales import LogVariance
from nestla.terms.base import Role, Term

# A predictor is within another model's span if it leaves less than this share of its size. A lower limit would mistake
# the ridge for a real difference, and a higher one would pass columns that are merely alike.
_SPANNED = 1e-4
# This share of each diagonal entry lets the regression pass aliased columns. A larger one leaves more unexplained.
_RIDGE = 1e-10


def why_not_nested(small: Problem, large: Problem) -> Iterator[str]:
    """Yield each reason why the first model is no special case of the second."""
    ours, theirs = small.response.family.plain, large.response.family.plain
    if (ours.key != theirs.key and ours.key not in dict(theirs.special_cases)) or ours.link != theirs.link:
        yield f"the {ours.title} family is no special case of the {theirs.title} that a likelihood ratio can test"
    if ours.dependence_label and not theirs.dependence_label:
        yield f"only the smaller has {ours.dependence_label}"
    others = {each.auxiliary: k for k, each in enumerate(large.structure.description.predictors)}
    for k, predictor in enumerate(small.structure.description.predictors):
        if (other := others.get(predictor.auxiliary)) is not None:
            yield from _missing_terms(small.structure, k, large.structure, other)
            if not _is_spanned(small, k, large, other, with_groups=False):
                yield "the larger cannot reproduce the fixed effects and offsets of the smaller"
            if not _is_spanned(small, k, large, other, with_groups=True):
                yield "the larger cannot reproduce the random effects of the smaller"
        elif any(predictor.components().values()):
            yield f"only the smaller lets '{predictor.auxiliary}' vary"
    for parameter in small.parameters:
        twin = next((other for other in large.parameters if other.name == parameter.name), None)
        if twin and not twin.is_free and (parameter.is_free or not np.isclose(twin.start, parameter.start)):
            yield f"the larger holds '{twin.name}' fixed"


def boundary_count(small: Structure, large: Structure) -> int:
    """Return how many parameters of the larger model lie on their boundary in the smaller."""
    of_family = dict(large.response.family.plain.special_cases).get(small.response.family.plain.key, 0)
    return of_family + max(_variance_count(large) - _variance_count(small), 0)


def _variance_count(structure: Structure) -> int:
    count = 0
    for block in (placed.block for placed in structure.blocks if placed.block.is_random):
        own = block.parameters[:1] if block.precision.is_scaled_by_first else block.parameters
        count += sum(isinstance(parameter.scale, LogVariance) for parameter in own)
    return count


def _missing_terms(small: Structure, k: int, large: Structure, other: int) -> Iterator[str]:
    """Yield a reason for each penalised term that has no counterparts, which have its role and read its columns."""
    theirs = _penalised_terms(large, other)
    for role, term in _penalised_terms(small, k):
        groups = set(names_in(*term.label_inputs[:1]))
        alike = [each for own, each in theirs if own == role and groups <= set(names_in(*each.label_inputs))]
        if not set(names_in(*term.inputs)) <= {name for each in alike for name in names_in(*each.inputs)}:
            yield f"the larger lacks {term.name}"


def _penalised_terms(structure: Structure, k: int) -> list[tuple[Role, Term]]:
    roles = {placed.block.name: placed.block.role for placed in structure.blocks if placed.block.role != "fixed"}
    return [(roles[term.name], term) for term in structure.description.predictors[k].terms if term.name in roles]


def _is_spanned(small: Problem, k: int, large: Problem, other: int, with_groups: bool) -> bool:
    """Return whether the larger model can fit a predictor's offsets plus a random mix of its fixed effects.

    With `with_groups` the mix has the effects of groups too, and any term may fit it. Otherwise no random one may.
    """
    x, rng = np.zeros(small.pattern.size), np.random.default_rng(0)
    for block, _, coefficients, _ in small.structure.blocks:
        if block.role == "fixed" or (with_groups and block.group_size):
            x[coefficients] = rng.uniform(1, 2, block.size) * small.structure.units[coefficients]
    x[small.aliasing.coefficients] = 0
    target = _predictor(small, small.solver.project(x), k) - _predictor(large, np.zeros(large.pattern.size), other)
    is_used = np.zeros(large.pattern.size, dtype=bool)
    for block, predictor, coefficients, _ in large.structure.blocks:
        is_used[coefficients][block.flat if block.is_random and not with_groups else slice(None)] = predictor == other
    left = _residuals(large, target, other, Subset(large, is_used))
    if not large.response.family.has_intercept:  # The level of its predictor is set elsewhere, as by cutpoints.
        constant = _residuals(large, np.ones(target.size), other, Subset(large, is_used))
        left -= constant * (constant @ left) / (constant @ constant + _SPANNED**2 * target.size)
    return bool(np.linalg.norm(left) <= _SPANNED * np.linalg.norm(target))


def _predictor(problem: Problem, x: Floats, k: int) -> Floats:
    raw = problem.design.columns.linear.to_raw(x)
    return np.concatenate(problem.each(lambda chunk: problem.predictors(chunk, raw)[k]))


def _residuals(problem: Problem, target: Floats, k: int, subset: Subset) -> Floats:
    """Return what least squares on a subset of predictor k's coefficients leaves of a target (n,)."""
    design, pattern = problem.design.linear, problem.pattern
    ends = np.cumsum(problem.each(lambda chunk: len(chunk.rows)))

    def sums(chunk: Chunk, own: Floats) -> list[Floats]:
        weights = np.array([[float(pair == (k, k))] for pair in design.predictor_pairs]).repeat(own.size, 1)
        scores = np.eye(design.predictors)[k, :, None] * own
        return [design.cross_products(chunk.rows, weights), design.multiply_transposed(chunk.rows, scores)]

    products, scores = totals(problem.each(sums, np.split(target, ends[:-1])))
    gram, every = design.assemble(products), np.arange(pattern.size)
    gram[pattern.locate(every, every)] += _RIDGE * (gram[pattern.locate(every, every)] + 1)
    x = problem.solver.factorise(subset.restrict(gram)).solve(within(subset, design.columns.from_raw(scores)))
    return target - _predictor(problem, within(subset, x), k) + _predictor(problem, 0 * x, k)
