"""Fitting a description, with bases of default size that grow until they are large enough."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from nestla.data.source import Source, added
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, Record
from nestla.engines.fitting.separation import Separation, find_separation, without_shrinkage
from nestla.engines.laplace.descent import SearchResult
from nestla.engines.laplace.likelihood import RowLikelihood
from nestla.engines.laplace.reml import estimate
from nestla.errors import OptimizationError
from nestla.model.description import Description
from nestla.model.layout import Placed
from nestla.model.learning import learn_structure
from nestla.model.problem import Problem
from nestla.model.streamed import problem_of
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.threads import parallel_map
from nestla.numerics.runtime.trace import record, tolerating
from nestla.parameters.parameter import Settings
from nestla.terms.base import Term

# A larger basis, or a dispersion that may be nothing, must raise the log evidence by this much to be kept.
WORTH_KEEPING = 1.0


class Attempt(NamedTuple):
    """A fit that may yet lose to another, with what its warnings will need."""

    fit: Fit
    problem: Problem
    found: SearchResult
    settings: Settings
    separation: Separation | None = None

    @classmethod
    def of(cls, problem: Problem, found: SearchResult, observed: Source, settings: Settings) -> "Attempt":
        head, searched = observed.head, (found.at_boundary, found.evaluations, found.is_exact_optimum)
        fit = Fit(found.mode, Record(list(head.columns), head.zones, *searched, is_joint_mode=found.is_joint_mode))
        return cls(fit, problem, found, settings)


def attempt(problem: Problem, observed: Source, starts: Mapping[str, float], settings: Settings) -> Attempt:
    found = estimate(problem, starts)
    sizes = ", ".join(f"{placed.block.name} ({placed.block.size:,})" for placed in problem.structure.blocks)
    record("fit", f"of {sizes}", found.mode.log_marginal_likelihood)
    return Attempt.of(problem, found, observed, settings)


def grown(
    description: Description, observed: Source, with_targets: Source, starts: Mapping[str, float], is_whole: bool
) -> Attempt:
    """Fit, and fit again for as long as a term of default size seems cramped. The best attempt is kept.

    A description that is not `is_whole` is a stage on the way, so priors may name what it lacks.
    """
    best, is_refined, kept = None, False, list[Placed]()
    settings = Settings(description.priors, description.is_integrated)
    while True:
        structure = learn_structure(description, observed, with_targets, starts, settings, kept)
        if is_whole:
            settings.require_all_claimed()
        try:
            latest = attempt(problem_of(structure, observed), observed, starts, settings)
        except OptimizationError as error:  # nobody asked for this larger basis, which may reproduce the response
            if best is None:
                raise
            record("failure", f"The fit with larger bases failed. {error}")
            break
        if (
            best is None
            or is_refined
            or latest.fit.mode.log_marginal_likelihood > best.fit.mode.log_marginal_likelihood + WORTH_KEEPING
        ):
            best = latest
        if not (larger := _larger_terms(latest.fit, latest.problem, observed)):
            break
        is_refined = any(term.grows_for_accuracy for term in larger.values())
        description, starts = description.with_terms(larger), _starts_for(larger, latest.fit, starts)
        kept = [placed for placed in structure.blocks if placed.block.name not in larger]
    return _checked_for_separation(best, observed) if is_whole else best


def _checked_for_separation(found: Attempt, observed: Source) -> Attempt:
    """Return the attempt with any separation noted, or else refitted if the vague prior moved a finite estimate."""
    separation = find_separation(found.problem, found.fit.mode, observed)
    if separation and (vaguer := without_shrinkage(found.problem, found.fit.mode, observed)):
        with tolerating("The fit under a vaguer prior"):
            found = attempt(vaguer, observed, _estimates(found.fit), found.settings)
            separation = find_separation(vaguer, found.fit.mode, observed)
    return found._replace(separation=separation)


def _estimates(fit: Fit) -> dict[str, float]:
    return {parameter.name: value for parameter, value in zip(fit.structure.parameters, fit.theta, strict=True)}


def _starts_for(larger: Mapping[str, Term], fit: Fit, earlier: Mapping[str, float]) -> dict[str, float]:
    """The estimates, unless a term gains more than accuracy, and may now take over from a series or a group."""
    blocks = [placed.block for placed in fit.structure.blocks]
    regrown = [block for block in blocks if block.name in larger and not larger[block.name].grows_for_accuracy]
    if regrown and fit.structure.in_role("random"):
        return {name: earlier[name] for name in earlier.keys() - {p.name for b in regrown for p in b.parameters}}
    starts = {**earlier, **_estimates(fit)}
    # A basis that was too coarse for a wave may have been smoothed away.
    return starts | {p.name: max(starts[p.name], p.start) for block in regrown for p in block.parameters}


def _larger_terms(fit: Fit, problem: Problem, observed: Source) -> dict[str, Term]:
    blocks, x, theta = fit.structure.blocks, fit.mode.x, fit.theta

    def of_part(part: Table) -> list[Floats]:
        scores = RowLikelihood(problem.on(part)).scores(x, theta)
        return parallel_map(lambda placed: placed.block.score_sums(part, scores[placed.predictor]), blocks)

    sums = cache(lambda: observed.gather(of_part, added))
    larger = (
        placed.block.larger(fit.edf[placed.coefficients], lambda index=index: sums()[index])  # type: ignore[misc]
        for index, placed in enumerate(blocks)
    )
    return {term.name: term for term in larger if term}
