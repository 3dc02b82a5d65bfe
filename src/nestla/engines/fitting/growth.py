"""This module fits a description, and refits it until its bases of default size are large enough."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nestla.data.source import Source, added
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, FitRecord
from nestla.engines.fitting.separation import Separation, find_interpolation, find_separation, without_shrinkage
from nestla.engines.fitting.shrinkage import with_matched_priors
from nestla.engines.laplace.descent import SearchResult
from nestla.engines.laplace.newton import Mode
from nestla.engines.laplace.reml import estimate
from nestla.engines.likelihoods.choice import pass_likelihood_of
from nestla.errors import InferenceError
from nestla.formula.tree import Node, number
from nestla.model.description import Description
from nestla.model.layout import Placed
from nestla.model.learning import learn_structure
from nestla.model.problem import Chunk, Problem, total
from nestla.model.streamed import problem_of
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.threads import parallel_map
from nestla.numerics.runtime.trace import record, tolerating
from nestla.parameters.parameter import Settings
from nestla.terms.base import Term

# A larger basis, or an auxiliary parameter that could be zero, must raise the log marginal likelihood by this much to
# be kept. A lower value follows finer detail, and more noise.
WORTH_KEEPING = 1.0
# A dispersion counts if it exceeds the one that was assumed by this factor. A lower value would guard against slighter
# overfitting, and make more models pay for further fits.
_OVERDISPERSED = 1.3
# The normal priors that stand in for scale mixtures are matched and refitted at most this often. Most need under ten.
_MOST_MATCHINGS = 40
_UNSETTLED = "The scale-mixture approximation to the coefficients' priors did not settle. Use sample(), which is exact."


class Attempt(NamedTuple):
    """An attempt is a fit that another may yet replace, kept with what its warnings will need."""

    fit: Fit
    problem: Problem
    found: SearchResult
    settings: Settings
    separation: Separation | None = None
    coarsest: "Attempt | None" = None  # an earlier one with coarser meshes, which has the same design for less work

    @classmethod
    def of(cls, problem: Problem, found: SearchResult, observed: Source, settings: Settings) -> "Attempt":
        head, searched = observed.head, (found.at_boundary, found.evaluations, found.is_exact_optimum)
        fit = Fit(found.mode, FitRecord(list(head.columns), head.zones, *searched, is_joint_mode=found.is_joint_mode))
        return cls(fit, problem, found, settings)


class Precedent(NamedTuple):
    """What a fit can take over from a simpler one, or from one of another response to the same terms and covariates."""

    problem: Problem | None = None  # lends its design, with its order and analysis
    blocks: Sequence[Placed] = ()  # are not learned again. Their starts suit only a response of about the same scale.
    simpler: Fit | None = None  # lends the coefficients of its main predictor, as a start


def attempt(problem: Problem, observed: Source, starts: Mapping[str, float], settings: Settings) -> Attempt:
    """Estimate a problem's hyperparameters from any working values in `starts`, and add the fit to the trace."""
    try:
        found = estimate(problem, starts)
    except InferenceError as error:
        # At their joint mode, a penalised mean and any predictor that scales it can run down a funnel together.
        if problem.outer_predictors == problem.response.scales:
            raise
        record("failure", f"The fit failed, so the whole mean is integrated out for the further predictors. {error}")
        found = estimate(problem := problem.with_outer_predictors(problem.response.scales), starts)
    for count, refit in enumerate(matchings(problem, found.mode), 1):
        problem, found = refit
        settings.warnings += [_UNSETTLED] * (count == _MOST_MATCHINGS)
    sizes = ", ".join(f"{placed.block.name} ({placed.block.size:,})" for placed in problem.structure.blocks)
    record("fit", f"of {sizes}", found.mode.log_marginal_likelihood)
    return Attempt.of(problem, found, observed, settings)


def matchings(problem: Problem, mode: Mode) -> Iterator[tuple[Problem, SearchResult]]:
    """Yield refits, until the normal priors that stand in for any scale mixtures suit the rows."""
    for _ in range(_MOST_MATCHINGS):
        if not (matched := with_matched_priors(problem, mode)):
            return
        found = estimate(problem := matched, working_values(mode))
        yield problem, found
        mode = found.mode


def grown(
    description: Description,
    observed: Source,
    with_targets: Source,
    starts: Mapping[str, float],
    is_whole: bool,
    precedent: Precedent | None = None,
) -> Attempt:
    """Fit a model, and refit it until its bases and meshes of default size are as large as the data support.

    A description that is not `is_whole` is a stage on the way, so priors may name what it lacks.
    """
    settings = Settings(description.priors, description.is_integrated)
    lender, learned, simpler = precedent or Precedent()

    def fitted(variant: Description, start: Mapping[str, float], kept: Iterable[Placed] = ()) -> Attempt:
        structure = learn_structure(variant, observed, with_targets, start, settings, kept)
        if is_whole and not learned:
            settings.require_all_claimed()
        shared = lender.for_response(structure, observed) if lender and isinstance(observed, Table) else None
        problem = shared or problem_of(structure, observed)
        problem.start = _coefficients_from(simpler, problem) if simpler else None
        return attempt(problem, observed, start, settings)

    def resized(earlier: Fit, terms: Mapping[str, Term]) -> Attempt:
        nonlocal starts
        starts, kept = _starts_for(terms, earlier, starts), earlier.structure.blocks
        return fitted(earlier.structure.description.with_terms(terms), starts, _other_blocks(kept, terms))

    def assessed(found: Attempt) -> _Assessment:
        """Alternate between the dispersion and the fit under it, since an undersmoothed fit understates it."""
        quasi, structure, dispersion = found.fit, found.fit.structure, 1.0
        estimated, score_sums = _residual_sums(found.problem, quasi, observed)
        while estimated > _OVERDISPERSED * dispersion:
            dispersion = estimated
            record("fit", f"The response varies {dispersion:.3g} times as much as its family allows.")
            quasi = fitted(_tempered(structure.description, dispersion), starts, structure.blocks).fit
            estimated, _ = _residual_sums(found.problem, quasi, observed)
        return _Assessment(found, dispersion, quasi.edf, score_sums)

    found = fitted(description, starts, learned)
    # Where a search stopped short, other sizes would only fail again, so those of a simpler fit stand.
    is_comparable = found.found.is_exact_optimum or not simpler
    if is_comparable and any(placed.block.is_resizable for placed in found.fit.structure.blocks):
        # Nobody asked for these other sizes, so one that cannot be fitted only ends the search.
        with tolerating("A fit with another size of basis"):
            best = latest = assessed(found)
            while larger := latest.larger_terms():
                latest = assessed(resized(latest.attempt.fit, larger))
                if any(term.grows_for_accuracy for term in larger.values()):
                    best, found = latest, latest.attempt._replace(coarsest=found.coarsest or found)
                elif latest.gain_over(best) > WORTH_KEEPING:
                    best, found = latest, latest.attempt
            if smaller := best.smaller_terms():
                found = resized(found.fit, smaller)
    return _checked_for_separation(found, observed) if is_whole else found


class _Assessment(NamedTuple):
    """What a fit shows about the sizes of its terms, even if the family understates the variance.

    Smoothing parameters that trust such a family treat the extra noise as signal, and use up any basis. So sizes
    follow the quasi-likelihood (Wedderburn 1974), which is the log-likelihood over an estimated `dispersion`.
    """

    attempt: Attempt
    dispersion: float
    edf: Floats  # (p,), with hyperparameters that were chosen by quasi-likelihood
    score_sums: list[Floats]  # for each block

    def larger_terms(self) -> dict[str, Term]:
        theta, blocks = self.attempt.fit.theta, zip(self.attempt.fit.structure.blocks, self.score_sums, strict=True)
        terms = (p.block.larger(self.edf[p.coefficients], sums, theta[p.parameters]) for p, sums in blocks)
        return {term.name: term for term in terms if term}

    def smaller_terms(self) -> dict[str, Term]:
        """Return terms with small enough bases to limit the overfitting that overdispersion causes."""
        blocks = self.attempt.fit.structure.blocks if self.dispersion > 1 else []
        terms = (placed.block.smaller(self.edf[placed.coefficients]) for placed in blocks)
        return {term.name: term for term in terms if term}

    def gain_over(self, other: "_Assessment") -> float:
        """Return the gain in log marginal likelihood, with the gain in penalised fit divided by the dispersion."""
        ours, theirs = self.attempt.fit.mode, other.attempt.fit.mode
        discount = 1 - (self.dispersion * other.dispersion) ** -0.5
        gain = ours.log_marginal_likelihood - theirs.log_marginal_likelihood
        return gain - discount * (ours.point.value - theirs.point.value)


def _residual_sums(problem: Problem, fit: Fit, observed: Source) -> tuple[float, list[Floats]]:
    """Return the dispersion of the problem's rows about a fit, and each block's `score_sums`, from one pass."""
    blocks, raw = fit.structure.blocks, fit.structure.columns.to_raw(fit.mode.x)

    def by_block(part: Table, scores: Floats) -> list[Floats]:
        return parallel_map(lambda placed: placed.block.score_sums(part, scores[placed.predictor]), blocks)

    if problem.dependence:
        scores = pass_likelihood_of(problem).scores(fit.mode.x, fit.theta)
        return 1.0, observed.gather(lambda part: by_block(part, scores), added)

    def of_chunk(chunk: Chunk) -> tuple[Floats, Floats]:
        density = problem.response.log_density(chunk.observations, problem.predictors(chunk, raw), fit.theta, 2)
        scores, ones = [density[k] for k in range(problem.response.predictors)], np.ones(len(chunk.rows))
        sums = np.array([total(chunk, np.square(scores[0])), total(chunk, -density[0, 0] * ones)])
        return np.array([score * chunk.observations.frequency * ones for score in scores]), sums

    def of_part(part: Table) -> list[Floats]:
        by_chunk, sums = zip(*problem.on(part).each(of_chunk), strict=True)
        return [np.sum(sums, axis=0), *by_block(part, np.hstack(by_chunk))]

    (squares, information), *score_sums = observed.gather(of_part, added)
    if problem.response.free or problem.response.scales:  # the variance is estimated
        return 1.0, score_sums
    # Under the family's own variance, the squared scores add up to the information, less the share that was fitted.
    rows = max(problem.totals.frequency, problem.totals.rows)
    return float(squares / information * rows / max(rows - fit.edf.sum(), 1e-6 * rows)), score_sums


def _tempered(description: Description, dispersion: float) -> Description:
    """Return the model whose log-likelihood is divided by the `dispersion`."""
    frequencies = Node("/", (description.frequencies or number(1.0), number(dispersion)))
    return replace(description, frequencies=frequencies)


def _other_blocks(blocks: Iterable[Placed], terms: Mapping[str, Term]) -> list[Placed]:
    return [placed for placed in blocks if placed.block.name not in terms]


def _checked_for_separation(found: Attempt, observed: Source) -> Attempt:
    """Return the attempt with any separation noted, or else refitted if the vague prior moved a finite estimate."""
    separation = find_separation(found.problem, found.fit.mode, observed)
    if separation and (vaguer := without_shrinkage(found.problem, found.fit.mode, observed)):
        with tolerating("The fit under a vaguer prior"):
            found = attempt(vaguer, observed, working_values(found.fit.mode), found.settings)
            separation = find_separation(vaguer, found.fit.mode, observed)
    return found._replace(separation=separation or find_interpolation(found.problem, found.fit.mode))


def _coefficients_from(simpler: Fit, problem: Problem) -> Floats:
    """Return x (p,) with the blocks that the main predictor shares with a simpler fit, and NaN elsewhere."""
    x = np.full(problem.pattern.size, np.nan)
    theirs = {placed.block.name: placed for placed in simpler.structure.blocks if not placed.predictor}
    for block, predictor, coefficients, _ in problem.structure.blocks:
        if not predictor and (same := theirs.get(block.name)) and same.block.size == block.size:
            x[coefficients] = simpler.mode.x[same.coefficients]
    return x


def working_values(mode: Mode) -> dict[str, float]:
    """Return the θ of a mode by name, as starts for another fit."""
    return {parameter.name: value for parameter, value in zip(mode.problem.parameters, mode.theta, strict=True)}


def _starts_for(larger: Mapping[str, Term], fit: Fit, earlier: Mapping[str, float]) -> dict[str, float]:
    """Return the working values, by name, from which to refit with some terms resized.

    They are the last fit's estimates. But a smooth with a new basis may take over from a series or a group, so a model
    with random terms goes back to the `earlier` starts.
    """
    blocks = [placed.block for placed in fit.structure.blocks]
    regrown = [block for block in blocks if block.name in larger and not larger[block.name].grows_for_accuracy]
    if regrown and fit.structure.in_role("random"):
        return {name: earlier[name] for name in earlier.keys() - {p.name for b in regrown for p in b.parameters}}
    starts = {**earlier, **working_values(fit.mode)}
    # A basis that was too coarse for a wave may have been smoothed away.
    return starts | {p.name: max(starts[p.name], p.start) for block in regrown for p in block.parameters}
