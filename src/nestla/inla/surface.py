"""A cheap copy of a dear log density in any number of dimensions, and a few weighted points that stand for it.

The copy is a product of profiles along the axes, times a Gaussian process for what that leaves. Points are
added where the process is unsure and there is mass, until it foresees them. It knows nothing of models.
"""

from collections.abc import Callable
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import numpy as np
import scipy  # which loads a subpackage only when it is used
from scipy import linalg, special

from nestla.arrays import Floats, Ints, Mask
from nestla.inla.profile import Profile, march
from nestla.runtime.threads import parallel_map

_SAMPLE_SIZE, _CANDIDATES = 4096, 512
_MOST_ROUNDS, _FORESEEN = 10, 0.1  # the error in log density at which no more points are added
_NOISE = 1e-4


class Surface(NamedTuple):
    log_mass: float
    sample: Floats  # many points, a row each, that with their weights follow the density
    sample_weights: Floats
    points: Floats  # a few of those at which it was evaluated
    weights: Floats


def explore(log_density: Callable[[Floats], float], is_wide: Mask) -> Surface:
    """The density is roughly standard normal, and its log is 0 at the origin. It may be -inf anywhere else.

    What the points will average is nearly linear along any axis that is not wide, so fewer of them are needed.
    """
    size = is_wide.size
    step, axes = 1.0 if size == 1 else 1.75, np.eye(size)
    halves = parallel_map(
        lambda way: march(lambda t: log_density(t * axes[way[0]]), way[1]),
        [(j, length) for j in range(size) for length in (-step, step)],
    )
    lines = [halves[2 * j] | {0.0: 0.0} | halves[2 * j + 1] for j in range(size)]
    # Two axes miss little, as does a narrow one. With many, a heavy-tailed sample's weights would vary too much.
    lightness = np.where(is_wide & (size > 2), max(3.0, size / 2), 20.0)
    copy = _Copy(
        [
            Profile(line if len(line) > 1 else line | {1e-3: 0.0}, own)
            for line, own in zip(lines, lightness, strict=True)
        ]
    )
    on_axes = [(t * axes[j], value) for j, line in enumerate(lines) for t, value in line.items() if t]
    copy.learn(np.array([np.zeros(size), *(t for t, _ in on_axes)]), np.array([0, *(value for _, value in on_axes)]))
    for turn in range(_MOST_ROUNDS if size > 1 else 0):
        places = copy.most_telling(2 * size) if turn else copy.place(_corners(size))
        values = np.array(parallel_map(log_density, list(places)))
        error = copy.error(places, values)
        copy.learn(places, values)
        if error < _FORESEEN:
            break
    weights = special.softmax(log_weights := copy.log_weights())
    chosen, shares = _matching_moments(copy.scores, copy.values, copy.z, weights, is_wide)
    log_mass = special.logsumexp(log_weights) + sum(profile.log_mass for profile in copy.profiles)
    return Surface(float(log_mass), copy.sample, weights, copy.places[chosen], shares)


class _Copy:
    """It works in the scores z, in which the product of the profiles is standard normal."""

    def __init__(self, profiles: list[Profile]) -> None:
        size = len(profiles)
        self.profiles, self.places, self.values = profiles, np.zeros((0, size)), np.zeros(0)
        self.z = special.ndtri(even_points(_SAMPLE_SIZE, size))
        self.sample = self.place(self.z)
        pairs = zip(profiles, self.sample.T, strict=True)
        self._log_weights = sum(profile.log_weight(column) for profile, column in pairs) - np.log(_SAMPLE_SIZE)

    def place(self, z: Floats) -> Floats:
        return np.column_stack([profile.place(column) for profile, column in zip(self.profiles, z.T, strict=True)])

    def learn(self, places: Floats, values: Floats) -> None:
        self.places, self.values = np.vstack([self.places, places]), np.append(self.values, values)
        self.scores, remainders = self._remainders(self.places, self.values)
        self._root = linalg.cholesky(_kernel(self.scores, self.scores) + _NOISE * np.eye(remainders.size), lower=True)
        self._loadings = linalg.cho_solve((self._root, True), remainders)
        self._highest = remainders.max() + 0.5

    def error(self, places: Floats, values: Floats) -> float:
        """How badly some new values were foreseen, weighted by the mass near them."""
        z, remainders = self._remainders(places, values)
        foreseen = self._predict(z)
        weights = np.exp(
            0.5 * (_expanded(np.maximum(remainders, foreseen)) + self._product(places) - self.values.max())
        )
        typical = len(places) * np.exp(-0.25 * (z.shape[1] + 2))  # so that far-out points count for little
        return float(np.sqrt(weights @ np.square(remainders - foreseen) / max(weights.sum(), typical)))

    def log_weights(self) -> Floats:
        return self._log_weights + _expanded(self._predict(self.z))

    def most_telling(self, count: int) -> Floats:
        """The places with the most doubt and mass, each chosen as if those before it were known."""
        z = self.z[:_CANDIDATES]
        importance = np.exp(0.3 * (_expanded(self._predict(z)) - 0.5 * np.square(z).sum(axis=1)))
        known = linalg.solve_triangular(self._root, _kernel(self.scores, z), lower=True)
        doubt, chosen = 1 + _TILT * np.square(np.square(z).sum(axis=1)) - np.square(known).sum(axis=0), []
        for _ in range(count):
            chosen.append(best := int((importance * doubt).argmax()))
            link = (_kernel(z[best, None], z)[0] - known[:, best] @ known) / np.sqrt(abs(doubt[best]) + _NOISE)
            known, doubt = np.vstack([known, link]), doubt - np.square(link)
        return self.place(z[chosen])

    def _predict(self, z: Floats) -> Floats:
        return np.minimum(_kernel(z, self.scores) @ self._loadings, self._highest)

    def _remainders(self, places: Floats, values: Floats) -> tuple[Floats, Floats]:
        scores = [profile.score(column) for profile, column in zip(self.profiles, places.T, strict=True)]
        return np.column_stack(scores), _compressed(np.fmax(values - self._product(places), -40))

    def _product(self, places: Floats) -> Floats:
        """The log of the product of the profiles."""
        return np.sum([profile.log_density(t) for profile, t in zip(self.profiles, places.T, strict=True)], axis=0)


# The weight in the kernel of products of two scores, which are the first thing that the profiles miss.
_TILT = 0.01


def _kernel(a: Floats, b: Floats) -> Floats:
    products = a @ b.T
    distances = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * products
    return np.asarray(np.exp(distances / -(5 + 2 * a.shape[1])) + _TILT * np.square(products))


def _compressed(remainders: Floats) -> Floats:
    """A cliff would make the process ring, and how deep it is does not matter."""
    return np.where(remainders < -1, -1 - np.log(np.abs(remainders) + 1e-300), remainders)


def _expanded(compressed: Floats) -> Floats:
    return np.where(compressed < -1, -np.exp(np.minimum(-1 - compressed, 5)), compressed)


def _corners(size: int) -> Floats:
    """Corners of a cube, in number at most four times its dimension, at the radius of a typical point."""
    rows = 1 << (size - 1).bit_length()
    signs = linalg.hadamard(rows)[:, :size].astype(np.float64)
    if size in (3, 4):  # few enough to tell every pair's product from every other's
        signs = np.vstack([signs, signs * np.append(np.ones(size - 1), -1)])
    return np.unique(np.vstack([signs, -signs]), axis=0) * np.sqrt(1 + 2 / size)


def even_points(count: int, size: int) -> Floats:
    """A Kronecker sequence in the unit cube, from the square roots of the primes."""
    numbers = np.arange(2, 20 * size + 20)
    primes = numbers[(numbers[:, None] % numbers == 0).sum(axis=1) == 1][:size]
    half = np.arange(1, count // 2 + 1)[:, None] * np.sqrt(primes) % 1
    return np.stack([half, 1 - half], axis=1).reshape(count, size)


def _matching_moments(scores: Floats, values: Floats, z: Floats, weights: Floats, is_wide: Mask) -> tuple[Ints, Floats]:
    """Some of the evaluated points, with positive weights that give the sample's moments as nearly as can be."""
    size = z.shape[1]
    if size <= 2:
        products = [p for degree in range(1, 1 + 8 // size) for p in combinations_with_replacement(range(size), degree)]
    else:
        products = [(j,) * degree for j in range(size) for degree in range(1, 5)] + [*combinations(range(size), 2)]
    products = [p for p in products if is_wide[list(p)].all() or (len(p) <= 2 and len(set(p)) == 1)]
    # Low moments matter most, and no single point far out in a tail may carry them.
    stress = np.array([100.0, *(4.0 ** (2 - len(product)) for product in products)])

    def moments(points: Floats) -> Floats:
        return np.array([np.ones(len(points)), *(points[:, product].prod(axis=1) for product in products)])

    usable = np.flatnonzero(values > values.max() - 12 - size)
    design, wanted = stress[:, None] * moments(scores[usable]), stress * (moments(z) @ weights)
    shares = scipy.optimize.nnls(design, wanted, maxiter=100 * usable.size)[0]
    kept = shares > 1e-5
    return usable[kept], shares[kept] / shares[kept].sum()
