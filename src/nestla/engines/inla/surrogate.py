"""A cheap copy of a dear log density in any number of dimensions, and a few weighted points that stand for it.

The copy is a product of profiles along the axes, times a Gaussian process for what that leaves. Points are
added where the process is unsure and there is mass, until the quantiles settle. It knows nothing of models.
"""

from collections.abc import Callable
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import numpy as np
import scipy
from scipy import linalg, special
from scipy.special import ndtr

from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.calculus.quadrature import even_points
from nestla.numerics.runtime.threads import parallel_map

DEPTH = 5.8  # how far the log density falls before a tail is left to extrapolation
_STEEPEST_FALL, _MOST_STEPS = 6.0, 30


def march(log_density: Callable[[float], float], step: float) -> dict[float, float]:
    """Values from 0, where it is 0, in the direction of `step`. Steps grow on a plateau and shrink at a cliff."""
    found, here, value, top, nominal = {}, 0.0, 0.0, 0.0, abs(step)
    for _ in range(_MOST_STEPS):
        ahead = log_density(here + step)
        if not value - ahead < _STEEPEST_FALL + 0.5 * (top - value):
            step *= 0.5
            if abs(step) < 1e-3 * nominal:
                break
            continue
        fall, here, value, top = abs(value - ahead), here + step, ahead, max(top, ahead)
        found[here] = value
        if value < top - DEPTH:
            break
        if len(found) > 1 and fall < 0.9 * nominal:
            step *= 1.5
    return found


class Profile:
    """The density through some values, and a map of a standard normal z to a like one with heavier tails.

    Away from this line the tails may hold far more. The lower the `lightness`, the heavier they are made.
    """

    def __init__(self, values: dict[float, float], lightness: float) -> None:
        places, heights = np.array(sorted(values.items())).T
        # Each tail goes on as it left off, until it holds nothing.
        slopes = np.maximum((heights[[1, -2]] - heights[[0, -1]]) / np.diff(places)[[0, -1]], 0)
        reach = np.where(slopes > 0, np.minimum(8 / (slopes + 1e-300), np.ptp(places)), 1e-6)
        inner = np.interp(np.linspace(0, places.size - 1, 60 * places.size), np.arange(places.size), places)
        beyond = np.linspace(0, 1, 40)[1:]
        self._grid = np.concatenate([places[0] - reach[0] * beyond[::-1], inner, places[-1] + reach[1] * beyond])
        curve = np.minimum(scipy.interpolate.CubicSpline(places, heights)(inner), heights.max() + 1)
        tails = heights[[0, -1], None] - (slopes * reach)[:, None] * beyond
        self._heights = np.concatenate([tails[0, ::-1], curve, tails[1]])
        self._heavier = -lightness * np.log1p((self._heights.max() - self._heights) / lightness)
        density = np.exp(self._heavier)
        masses = np.concatenate([[0], np.cumsum(np.diff(self._grid) * (density[1:] + density[:-1]) / 2)])
        self.log_mass = float(np.log(masses[-1]))
        self._scores = np.linspace(-5, 5, 401)
        self._quantiles = np.interp(ndtr(self._scores), masses / masses[-1], self._grid)

    def place(self, z: Floats) -> Floats:
        return np.interp(z, self._scores, self._quantiles)

    def log_weight(self, place: Floats) -> Floats:
        """Of the density over the heavier one."""
        return np.interp(place, self._grid, self._heights - self._heavier)

    def log_density(self, place: Floats) -> Floats:
        return np.interp(place, self._grid, self._heights)


_SAMPLE_SIZE, _CANDIDATES = 4096, 2048
_MOST_ROUNDS, _SETTLED = 12, 0.07  # in sds: how little a round must move the quantiles
_WATCHED = np.array([0.02, 0.16, 0.5, 0.84, 0.98])
_NARROW, _VAGUE = 0.12, 0.2  # widths
_NOISE = 1e-4


class IntegrationDesign(NamedTuple):
    log_mass: float
    sample: Floats  # many points, a row each, that with their weights follow the density
    sample_weights: Floats
    points: Floats  # a few of those at which it was evaluated
    weights: Floats


def explore(
    log_density: Callable[[Floats], float], widths: Floats, warp: Callable[[Floats], Floats]
) -> IntegrationDesign:
    """The density is roughly standard normal, and its log is 0 at the origin. It may be -inf anywhere else.

    `widths` say how much one unit of each axis changes things: along a narrow one all is nearly linear, so fewer
    points are needed. `warp` takes each coordinate to one in which the axes interact smoothly, and 0 to 0.
    """
    size, is_wide = widths.size, widths > _NARROW
    step, axes = 1.0 if size == 1 else 1.75, np.eye(size)
    halves = parallel_map(
        lambda way: march(lambda t: log_density(t * axes[way[0]]), way[1]),
        [(j, length) for j in range(size) for length in (-step, step)],
    )
    lines = [halves[2 * j] | {0.0: 0.0} | halves[2 * j + 1] for j in range(size)]
    # A narrow axis misses little. With many axes, a heavy-tailed sample's weights would vary too much.
    lightness = np.where(is_wide & (size > 1), 3.0 if size == 2 else max(2.0, size / 2), 20.0)
    profiles = [
        Profile(line if len(line) > 1 else line | {1e-3: 0.0}, own) for line, own in zip(lines, lightness, strict=True)
    ]
    copy = _Copy(profiles, widths, warp)
    on_axes = [(t * axes[j], value) for j, line in enumerate(lines) for t, value in line.items() if t]
    copy.learn(np.array([np.zeros(size), *(t for t, _ in on_axes)]), np.array([0, *(value for _, value in on_axes)]))
    # Two vague axes can hide mass in a corner, so that one calm round proves little.
    calm, enough = 0, 1 + int((widths > _VAGUE).sum() > 1)
    for turn in range(_MOST_ROUNDS if size > 1 else 0):
        places, before = copy.most_telling(2 * size) if turn else copy.place(_corners(size)), copy.quantiles
        copy.learn(places, np.array(parallel_map(log_density, list(places))))
        calm = calm + 1 if (abs(copy.quantiles - before) < _SETTLED * (before[3] - before[1]) / 2).all() else 0
        if calm == enough:
            break
    weights = special.softmax(copy.log_weights)
    chosen, shares = _matching_moments(warp(copy.places), copy.values, warp(copy.sample), weights, is_wide)
    log_mass = special.logsumexp(copy.log_weights) + sum(profile.log_mass for profile in profiles)
    return IntegrationDesign(float(log_mass), copy.sample, weights, copy.places[chosen], shares)


class _Copy:
    """Its sample follows the profiles with heavier tails, and is standard normal in the scores z."""

    def __init__(self, profiles: list[Profile], widths: Floats, warp: Callable[[Floats], Floats]) -> None:
        size = len(profiles)
        self._profiles, self.places, self.values = profiles, np.zeros((0, size)), np.zeros(0)
        self.z = special.ndtri(even_points(_SAMPLE_SIZE, size))
        self.sample, self._order = self.place(self.z), self.z.T.argsort()
        self._lightening = self._by_axis(Profile.log_weight, self.sample).sum(axis=1) - np.log(_SAMPLE_SIZE)
        spreads = np.sqrt(special.softmax(self._lightening) @ np.square(warp(self.sample)))
        self._warp, self._stretch = warp, np.sqrt((2 * widths).clip(0.2, 1)) / spreads
        self._sample_inputs, self._links = self._inputs(self.sample), np.zeros((0, _SAMPLE_SIZE))

    def _inputs(self, places: Floats) -> Floats:
        """Those of the process: the warped coordinates, along which a narrow axis counts less, and then the falls."""
        falls = -self._by_axis(Profile.log_density, places)
        return np.stack([self._warp(places) * self._stretch, _DOUBT_PER_FALL * falls.clip(0, 12)])

    def _by_axis(self, function: Callable[[Profile, Floats], Floats], points: Floats) -> Floats:
        return np.column_stack([function(*pair) for pair in zip(self._profiles, points.T, strict=True)])

    def place(self, z: Floats) -> Floats:
        return self._by_axis(Profile.place, z)

    def learn(self, places: Floats, values: Floats) -> None:
        """Fit the process to what the product of the profiles leaves, and weight the sample by it."""
        self.places, self.values = np.vstack([self.places, places]), np.append(self.values, values)
        product, inputs = self._by_axis(Profile.log_density, self.places).sum(axis=1), self._inputs(self.places)
        remainders = _compressed(np.fmax(self.values - product, -40))
        self._root = linalg.cholesky(_kernel(inputs, inputs) + _NOISE * np.eye(remainders.size), lower=True)
        self._links = np.vstack([self._links, _kernel(self._inputs(places), self._sample_inputs)])
        foreseen = linalg.cho_solve((self._root, True), remainders) @ self._links
        self.log_weights = self._lightening + _expanded(np.minimum(foreseen, remainders.max() + _BOLDEST))
        masses = special.softmax(self.log_weights)[self._order].cumsum(axis=1)
        ordered = np.take_along_axis(self.sample.T, self._order, axis=1)
        self.quantiles = np.transpose([np.interp(_WATCHED, *pair) for pair in zip(masses, ordered, strict=True)])

    def most_telling(self, count: int) -> Floats:
        """The places with the most doubt and mass, each chosen as if those before it were known."""
        some, chosen = slice(_CANDIDATES), []
        importance = np.exp(self.log_weights[some] - 0.15 * np.square(self.z[some]).sum(axis=1))
        x, known = self._sample_inputs[:, some], linalg.solve_triangular(self._root, self._links[:, some], lower=True)
        lengths = np.square(x).sum(axis=2)
        doubt = (1 + _TILT * lengths[0] ** 2) * (1 + lengths[1]) - np.square(known).sum(axis=0)
        for _ in range(count):
            chosen.append(best := int((importance * doubt).argmax()))
            link = (_kernel(x[:, [best]], x)[0] - known[:, best] @ known) / np.sqrt(abs(doubt[best]) + _NOISE)
            known, doubt, importance[best] = np.vstack([known, link]), doubt - np.square(link), 0
        return self.sample[chosen]


# The weight in the kernel of products of two inputs, which are the first thing that the profiles miss.
_TILT = 0.01
_DOUBT_PER_FALL = 0.45
_BOLDEST = 0.5  # how far the process may rise above all that it has seen


def _kernel(first: Floats, second: Floats) -> Floats:
    """Matérn's, of smoothness 5/2, as a smoother one rings.

    It grows with how far each profile has fallen: elsewhere that fall may be twice as deep, or not there at all.
    """
    (a, a_falls), (b, b_falls) = first, second
    products = a @ b.T
    squares = np.abs(np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * products)
    squares *= 5 / (2.5 + a.shape[1])
    distances = np.sqrt(squares)
    smooth = (1 + distances + squares / 3) * np.exp(-distances) + _TILT * np.square(products)
    return np.asarray(smooth * (1 + a_falls @ b_falls.T))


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


def _matching_moments(
    known: Floats, values: Floats, sample: Floats, weights: Floats, is_wide: Mask
) -> tuple[Ints, Floats]:
    """Some of the evaluated points, with positive weights that give the sample's moments as nearly as can be."""
    size, mean = sample.shape[1], weights @ sample
    sd = np.sqrt(weights @ np.square(sample - mean))
    if size <= 2:
        products = [p for degree in range(1, 1 + 8 // size) for p in combinations_with_replacement(range(size), degree)]
    else:
        products = [(j,) * degree for j in range(size) for degree in range(1, 5)] + [*combinations(range(size), 2)]
    products = [p for p in products if is_wide[list(p)].all() or (len(p) <= 2 and len(set(p)) == 1)]
    # Low moments matter most, and no single point far out in a tail may carry them.
    stress = np.array([100.0, *(4.0 ** (2 - len(product)) for product in products)])

    def moments(points: Floats) -> Floats:
        scores = ((points - mean) / sd).T.copy()
        return np.array([np.ones(len(points)), *(scores[list(product)].prod(axis=0) for product in products)])

    usable = np.flatnonzero(values > values.max() - 12 - size)
    design, wanted = stress[:, None] * moments(known[usable]), stress * (moments(sample) @ weights)
    shares = scipy.optimize.nnls(design, wanted, maxiter=100 * usable.size)[0]
    kept = shares > 1e-5
    return usable[kept], shares[kept] / shares[kept].sum()
