"""Multinomial NUTS (Hoffman and Gelman 2014; Betancourt 2017) as a compiled state machine.

It returns a position for each chain and is then given the log density and gradient there, so the density stays in NumPy
and one call serves all chains. The target should be near N(0, I). The integrator is split: that Gaussian part is an
exact rotation, and only the remainder's gradient, the force, changes the momentum (Shahbaba et al. 2014).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.kernel import inlined, kernel

MAX_DEPTH = 10  # a deeper tree can cross a harder target, and each level doubles its cost
QUARTER_TURN = math.pi / 2
_DIVERGENCE = 1000.0  # an error in energy above this ends the trajectory as a divergence
# A quarter turn of a standard normal gives an independent draw, and running on to the U-turn only
# mirrors it. So where long steps show the target to be nearly normal, most trajectories end there, and their last
# point is accepted or refused as in plain Hamiltonian Monte Carlo.
_NEARLY_NORMAL = 0.45  # the step size above which trajectories are cut short; a lower one would cut harder targets
_LONG_ENOUGH = 1.5  # the step size above which a single step makes the quarter turn
_CAUTION = 0.75  # planned steps are at most this share of the adapted size; longer ones are fewer, and refused more
_SHARE_RUN_IN_FULL = 0.1  # these still run to the U-turn, which costs steps and explores the tails

CHAIN = np.dtype(
    [
        (name, np.int64)
        for name in ("iteration", "normals_used", "uniforms_used", "trees", "steps", "most_depth", "planned", "heading")
    ]
    + [(name, np.float64) for name in ("step", "size", "log_average_size", "shortfall", "energy", "accepted")]
)
# A tree is a run of 2^depth points. Its vectors are, in order: the momenta at its first and last
# points, the sum of all momenta, and the position and force of the point that it proposes.
TREE = np.dtype([("depth", np.int64), ("log_weight", np.float64), ("log_density", np.float64)])
FIRST, LAST, SUM, POSITION, FORCE = range(5)
DRAW = np.dtype(
    [(name, np.float64) for name in ("lp", "energy", "step_size", "acceptance_rate")]
    + [("n_steps", np.int64), ("tree_depth", np.int64), ("diverging", np.bool_)],
    align=True,
)


class State(NamedTuple):
    """The state of several chains. The first axis of each array is the chain."""

    chains: NDArray[Any]
    trees: NDArray[Any]  # a stack: the trajectory so far, and then the unfinished parts of its extension
    vectors: Floats
    ends: Floats  # the position, momentum and force at the trajectory's two ends
    positions: Floats  # (chains, d), where the density is to be evaluated next
    normals: Floats
    uniforms: Floats
    draws: Floats
    statistics: NDArray[Any]

    @classmethod
    def at(cls, starts: Floats, draws: Floats, statistics: NDArray[Any]) -> "State":
        count, size = starts.shape
        chains = np.zeros(count, CHAIN)
        normals, uniforms = np.empty((count, max(1, 2**14 // size), size)), np.empty((count, 4096))
        chains["size"], chains["normals_used"], chains["uniforms_used"] = 0.5, normals.shape[1], uniforms.shape[1]
        trees, vectors = np.zeros((count, MAX_DEPTH + 2), TREE), np.zeros((count, MAX_DEPTH + 2, 5, size))
        return cls(
            chains, trees, vectors, np.zeros((count, 2, 3, size)), starts.copy(), normals, uniforms, draws, statistics
        )


@kernel
def advance(
    state: State, log_densities: Floats, gradients: Floats, warmup: int, target_accept: float, pauses: bool
) -> bool:
    """Move each chain to its next position, given the log densities, (chains,), and gradients, (chains, d).

    Return True if a chain is finished or out of random numbers. With `pauses`, also return True after each draw. The
    chain then restarts from that draw, so its density may change in between.
    """
    needs_attention = False
    for c in range(state.chains.size):
        chain = state.chains[c]
        if chain.iteration == warmup + state.draws.shape[1]:
            continue
        if chain.trees == 0:
            state.trees[c, 0].log_density = log_densities[c]
            for j in range(gradients.shape[1]):
                state.vectors[c, 0, POSITION, j] = state.positions[c, j]
                state.vectors[c, 0, FORCE, j] = gradients[c, j] + state.positions[c, j]
            _begin(state, c, chain.iteration < warmup)
        else:
            error = _finish_step(state, c, log_densities[c], gradients[c])
            if not error < _DIVERGENCE or not (_follow_plan(state, c) if chain.planned else _absorb(state, c)):
                _record(state, c, not error < _DIVERGENCE, warmup, target_accept)
                if pauses:
                    _copy(state.vectors[c, 0, POSITION], state.positions[c])
                    chain.trees, needs_attention = 0, True
                    continue
                _begin(state, c, chain.iteration < warmup)
        _start_step(state, c)
        needs_attention |= chain.iteration == warmup + state.draws.shape[1] or is_short_of_numbers(state, c)
    return needs_attention


@kernel
def is_short_of_numbers(state: State, c: int) -> bool:
    chain = state.chains[c]
    return chain.normals_used == state.normals.shape[1] or chain.uniforms_used + 2 * MAX_DEPTH > state.uniforms.shape[1]


@inlined
def _uniform(state: State, c: int) -> float:
    state.chains[c].uniforms_used += 1
    return state.uniforms[c, state.chains[c].uniforms_used - 1]


@kernel
def _copy(source: Floats, target: Floats) -> None:
    for j in range(source.size):
        target[j] = source[j]


@kernel
def _begin(state: State, c: int, is_adapting: bool) -> None:
    """Start a trajectory from the point that the last one chose."""
    chain, tree, vectors = state.chains[c], state.trees[c, 0], state.vectors[c, 0]
    momentum, kinetic = state.normals[c, chain.normals_used], 0.0
    chain.normals_used += 1
    for j in range(momentum.size):
        kinetic += 0.5 * momentum[j] ** 2
    for row in range(3):
        _copy(momentum, vectors[row])
    for end in range(2):
        _copy(vectors[POSITION], state.ends[c, end, 0])
        _copy(momentum, state.ends[c, end, 1])
        _copy(vectors[FORCE], state.ends[c, end, 2])
    tree.depth, tree.log_weight = 0, 0.0
    chain.trees, chain.steps, chain.accepted, chain.energy = 1, 0, 0.0, kinetic - tree.log_density
    chain.step, chain.most_depth, chain.planned = chain.size, MAX_DEPTH, 0
    if chain.size > _NEARLY_NORMAL and _uniform(state, c) > _SHARE_RUN_IN_FULL:
        if is_adapting:
            chain.most_depth = 1 if chain.size > _LONG_ENOUGH else 2
        else:
            chain.planned = 1 if chain.size > _LONG_ENOUGH else math.ceil(QUARTER_TURN / (_CAUTION * chain.size))
            chain.step = QUARTER_TURN / chain.planned
    chain.step *= 0.9 + 0.2 * _uniform(state, c)  # a fixed step could resonate with the rotation
    chain.heading = _uniform(state, c) < 0.5


@kernel
def _start_step(state: State, c: int) -> None:
    """Make the first half step of the momentum, and then the rotation."""
    chain = state.chains[c]
    end, step = state.ends[c, chain.heading], chain.step if chain.heading else -chain.step
    z, momentum, force, out = end[0], end[1], end[2], state.positions[c]
    cos, sin = math.cos(step), math.sin(step)
    for j in range(z.size):
        kicked = momentum[j] + 0.5 * step * force[j]
        z[j], momentum[j] = cos * z[j] + sin * kicked, cos * kicked - sin * z[j]
    _copy(z, out)


@kernel
def _finish_step(state: State, c: int, log_density: float, gradient: Floats) -> float:
    """Make the second half step of the momentum, push the new point as a tree, and return its error in energy."""
    chain = state.chains[c]
    end, step = state.ends[c, chain.heading], chain.step if chain.heading else -chain.step
    z, momentum, force, kinetic = end[0], end[1], end[2], 0.0
    for j in range(z.size):
        force[j] = gradient[j] + z[j]
        momentum[j] += 0.5 * step * force[j]
        kinetic += 0.5 * momentum[j] ** 2
    error = kinetic - log_density - chain.energy
    tree, vectors = state.trees[c, chain.trees], state.vectors[c, chain.trees]
    tree.depth, tree.log_weight, tree.log_density = 0, -error, log_density
    for row in range(3):
        _copy(momentum, vectors[row])
    _copy(z, vectors[POSITION])
    _copy(force, vectors[FORCE])
    chain.trees += 1
    chain.steps += 1
    chain.accepted += math.exp(-max(error, 0.0)) if error < _DIVERGENCE else 0.0
    return error


@kernel
def _follow_plan(state: State, c: int) -> bool:
    """Take the new point off the stack. Return False if it is the last one planned, after a Metropolis test of it."""
    chain = state.chains[c]
    chain.trees = 1
    if chain.steps < chain.planned:
        return True
    if math.log(_uniform(state, c)) < state.trees[c, 1].log_weight:
        _choose(state, c, 0)
    return False


@inlined
def _choose(state: State, c: int, older: int) -> None:
    """Give a tree on the stack the proposal of the one above it."""
    for row in (POSITION, FORCE):
        _copy(state.vectors[c, older + 1, row], state.vectors[c, older, row])
    state.trees[c, older].log_density = state.trees[c, older + 1].log_density


@kernel
def _absorb(state: State, c: int) -> bool:
    """Merge the trees of equal depth on top of the stack. Return False if the trajectory ends."""
    chain, trees = state.chains[c], state.trees[c]
    while chain.trees > 1 and trees[chain.trees - 1].depth == trees[chain.trees - 2].depth:
        chain.trees -= 1
        old, new = trees[chain.trees - 1], trees[chain.trees]
        older, newer = state.vectors[c, chain.trees - 1], state.vectors[c, chain.trees]
        larger = max(old.log_weight, new.log_weight)
        both = larger + math.log1p(math.exp(-abs(old.log_weight - new.log_weight)))
        # At the top level the choice favours the new tree, which is biased progressive sampling.
        if math.log(_uniform(state, c)) < new.log_weight - (old.log_weight if chain.trees == 1 else both):
            _choose(state, c, chain.trees - 1)
        old.depth, old.log_weight = old.depth + 1, both
        if not _join(older, newer):
            return False
    if chain.trees == 1:
        if trees[0].depth == chain.most_depth:
            return False
        if _uniform(state, c) < 0.5:
            chain.heading = 1 - chain.heading
            first, last = state.vectors[c, 0, FIRST], state.vectors[c, 0, LAST]
            for j in range(first.size):
                first[j], last[j] = last[j], first[j]
    return True


@kernel
def _join(older: Floats, newer: Floats) -> bool:
    """Append one tree to another. Return False at a U-turn: over both, or over either and the next point."""
    whole_first = whole_last = early_first = early_last = late_first = late_last = 0.0
    for j in range(older.shape[1]):
        whole = older[SUM, j] + newer[SUM, j]
        early, late = older[SUM, j] + newer[FIRST, j], older[LAST, j] + newer[SUM, j]
        whole_first += whole * older[FIRST, j]
        whole_last += whole * newer[LAST, j]
        early_first += early * older[FIRST, j]
        early_last += early * newer[FIRST, j]
        late_first += late * older[LAST, j]
        late_last += late * newer[LAST, j]
        older[SUM, j], older[LAST, j] = whole, newer[LAST, j]
    return min(whole_first, whole_last, early_first, early_last, late_first, late_last) > 0


@kernel
def _record(state: State, c: int, diverged: bool, warmup: int, target_accept: float) -> None:
    """Keep the chosen point, or in warm-up adapt the step by Nesterov's dual averaging."""
    chain, tree = state.chains[c], state.trees[c, 0]
    acceptance = chain.accepted / chain.steps
    chain.iteration += 1
    if chain.iteration <= warmup:
        count = float(chain.iteration)
        chain.shortfall += (target_accept - acceptance - chain.shortfall) / (count + 10)
        chain.shortfall = max(chain.shortfall, -0.1 / math.sqrt(count))  # do not push against the cap on the step size
        log_size = min(-10 * math.sqrt(count) * chain.shortfall, math.log(QUARTER_TURN))
        chain.log_average_size += (log_size - chain.log_average_size) * count**-0.75
        chain.size = math.exp(log_size if chain.iteration < warmup else chain.log_average_size)
    else:
        _copy(state.vectors[c, 0, POSITION], state.draws[c, chain.iteration - warmup - 1])
        draw = state.statistics[c, chain.iteration - warmup - 1]
        draw.lp, draw.energy, draw.step_size, draw.acceptance_rate = (
            tree.log_density,
            chain.energy,
            chain.step,
            acceptance,
        )
        draw.n_steps, draw.tree_depth, draw.diverging = chain.steps, tree.depth, diverged
