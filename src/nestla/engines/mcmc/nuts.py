"""Runs chains of NUTS on any target that is roughly standard normal."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nestla.engines.mcmc.config import SamplingConfig
from nestla.engines.mcmc.trajectory import DRAW, FORCE, State, advance, is_short_of_numbers
from nestla.errors import InferenceError
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.progress import progress
from nestla.numerics.runtime.threads import parallel_map

# Takes positions, (chains, d), and returns the log densities, (chains,), and the gradients, (chains, d).
Density = Callable[[Floats], tuple[Floats, Floats]]

_ROUND_SECONDS = 0.2  # longer rounds have less overhead, and answer Ctrl-C more slowly


class Evaluated(NamedTuple):
    """A position (d,), with its log density and the gradient (d,)."""

    z: Floats
    log_density: float
    gradient: Floats

    @classmethod
    def at(cls, density: Density, z: Floats) -> "Evaluated":
        values, gradients = density(z[None])
        return cls(z, float(values[0]), gradients[0])


class Alternating(Protocol):
    """One chain's density, which depends on other variables that the chain also updates."""

    size: int
    is_normal: bool  # whether the density is always standard normal, and so needs no trajectory

    def __call__(self, z: Floats) -> tuple[Floats, Floats]: ...

    def move(self, point: Evaluated, draw: int) -> tuple[Evaluated, Floats]:
        """Update the other variables after a draw. In warm-up `draw` is negative.

        Return the point to go on from, and at most `size` values to store in place of the draw.
        """


def run_chains(density: Density, size: int, config: SamplingConfig, together: int) -> tuple[Floats, NDArray[Any]]:
    """Return the draws, (chains, iterations, size), and the sampler's statistics, (chains, iterations).

    Groups of `together` chains share each call of the density, and the groups run in parallel. Every chain has its own
    random stream, so neither affects the random numbers that it gets.
    """
    parts = [slice(start, start + together) for start in range(0, config.n_chains, together)]
    return _run(_Group, [(density, part) for part in parts], size, config)


def run_alternating(chains: Sequence[Alternating], config: SamplingConfig) -> tuple[Floats, NDArray[Any]]:
    """Run chains whose densities change between draws. The results are as in `run_chains`."""
    kind = _NormalChain if chains[0].is_normal else _PausingChain
    return _run(kind, [(chain, slice(c, c + 1)) for c, chain in enumerate(chains)], chains[0].size, config)


def run_normal(size: int, config: SamplingConfig) -> tuple[Floats, NDArray[Any]]:
    """Draw from a target that is exactly standard normal. The results are as in `run_chains`."""
    stream = np.random.default_rng(config.seed)
    draws = stream.standard_normal((config.n_chains, config.n_samples, size))
    statistics = np.zeros(draws.shape[:2], DRAW)
    _describe_normal(statistics, -0.5 * np.vecdot(draws, draws), size, stream)
    return draws, statistics


def _describe_normal(statistics: NDArray[Any], log_densities: Floats, size: int, stream: np.random.Generator) -> None:
    """Fill in the statistics of independent draws, with the energy that a trajectory from each would have."""
    statistics["lp"], statistics["acceptance_rate"] = log_densities, 1
    statistics["energy"] = 0.5 * stream.chisquare(size, log_densities.shape) - log_densities


def _run(
    kind: "type[_Group | _NormalChain]", parts: Sequence[tuple[Any, slice]], size: int, config: SamplingConfig
) -> tuple[Floats, NDArray[Any]]:
    draws = np.empty((config.n_chains, config.n_samples, size))
    statistics = np.zeros((config.n_chains, config.n_samples), DRAW)
    streams = np.random.default_rng(config.seed).spawn(config.n_chains)
    groups = [kind(density, config, streams[part], draws[part], statistics[part]) for density, part in parts]
    with progress("Sampling", config.n_chains * (config.n_warmup + config.n_samples)) as tick:
        while groups := [group for group in groups if group.remaining]:
            tick(sum(parallel_map(lambda group: group.run_a_round(), groups)))
    return draws, statistics


class _NormalChain:
    """A chain whose density is always standard normal, so that each position is drawn afresh."""

    def __init__(
        self,
        chain: Alternating,
        config: SamplingConfig,
        streams: Sequence[np.random.Generator],
        draws: Floats,
        statistics: NDArray[Any],
    ) -> None:
        self._chain, self._stream, self._draws, self._statistics = chain, streams[0], draws[0], statistics[0]
        self.remaining, self._log_densities = config.n_warmup + config.n_samples, np.empty(config.n_samples)

    def run_a_round(self) -> int:
        """Run for a moment, and return the number of iterations done."""
        before, deadline = self.remaining, time.monotonic() + _ROUND_SECONDS
        while self.remaining and time.monotonic() < deadline:
            z = self._stream.standard_normal(self._chain.size)
            point = Evaluated(z, -0.5 * float(z @ z), -z)
            draw, self.remaining = len(self._draws) - self.remaining, self.remaining - 1
            _, kept = self._chain.move(point, draw)
            if draw >= 0:
                self._draws[draw], self._log_densities[draw] = kept, point.log_density
        if not self.remaining:
            _describe_normal(self._statistics, self._log_densities, self._chain.size, self._stream)
        return before - self.remaining


class _Group:
    pauses = False

    def __init__(
        self,
        density: Density,
        config: SamplingConfig,
        streams: Sequence[np.random.Generator],
        draws: Floats,
        statistics: NDArray[Any],
    ) -> None:
        self._density, self._config, self._streams = density, config, streams
        self._state = State.at(_dispersed_starts(density, streams, draws.shape[2]), draws, statistics)
        self._replenish()

    @property
    def remaining(self) -> int:
        return int((self._config.n_warmup + self._config.n_samples - self._state.chains["iteration"]).sum())

    def run_a_round(self) -> int:
        """Run for a moment, and return the number of iterations done."""
        state, config, before = self._state, self._config, self.remaining
        deadline = time.monotonic() + _ROUND_SECONDS
        while time.monotonic() < deadline:
            if advance(state, *self._evaluated(), config.n_warmup, config.target_accept, self.pauses):
                self._after_a_pause()
                if not self.remaining:
                    break
                self._replenish()
        return before - self.remaining

    def _evaluated(self) -> tuple[Floats, Floats]:
        return self._density(self._state.positions)

    def _after_a_pause(self) -> None:
        """Do nothing, since a plain density does not change between draws."""

    def _replenish(self) -> None:
        state = self._state
        for c, stream in enumerate(self._streams):
            if is_short_of_numbers(state, c):
                chain = state.chains[c]
                stream.standard_normal(out=state.normals[c, : chain["normals_used"]])
                stream.random(out=state.uniforms[c, : chain["uniforms_used"]])
                chain["normals_used"] = chain["uniforms_used"] = 0


class _PausingChain(_Group):
    pauses = True
    _density: Alternating
    _resumed: Evaluated | None = None  # where the next trajectory starts

    def _evaluated(self) -> tuple[Floats, Floats]:
        point, self._resumed = self._resumed, None
        return (np.array([point.log_density]), point.gradient[None]) if point else super()._evaluated()

    def _after_a_pause(self) -> None:
        state = self._state
        if state.chains["trees"][0] == 0:
            draw, z = int(state.chains["iteration"][0]) - self._config.n_warmup - 1, state.positions[0].copy()
            point = Evaluated(z, state.trees["log_density"][0, 0], state.vectors[0, 0, FORCE] - z)
            self._resumed, kept = self._density.move(point, draw)
            state.positions[0] = self._resumed.z
            if draw >= 0:
                state.draws[0, draw, : kept.size] = kept


def _dispersed_starts(density: Density, streams: Sequence[np.random.Generator], size: int) -> Floats:
    """Return overdispersed starts, (chains, size), each halved until the density there is reasonable."""
    starts = np.array([1.5 * stream.standard_normal(size) for stream in streams])
    peak, _ = density(np.zeros_like(starts))
    for _ in range(60):
        values, gradients = density(starts)
        is_lost = ~(values + 0 * gradients.sum(axis=1) > peak - 10 - np.square(starts).sum(axis=1))
        if not is_lost.any():
            return starts
        starts[is_lost] /= 2
    raise InferenceError("The posterior is not finite near its mode, so sampling cannot start.")
