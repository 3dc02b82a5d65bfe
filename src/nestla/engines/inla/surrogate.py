"""A cheap surrogate for an expensive log density in m dimensions, and a few weighted points that represent it.

The surrogate is a product of profiles along the axes, times a Gaussian process for the remainder. Points are added
where the process is uncertain and the density has mass, until the quantiles settle.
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

DEPTH = 5.8  # a tail is extrapolated after this fall in log density; a deeper one costs more points
_STEEPEST_FALL = 6.0  # a step that falls further is halved, which costs a point and keeps the spline from ringing
_MOST_STEPS = 30  # limits the cost of a tail that never falls


def march(log_density: Callable[[float], float], step: float) -> dict[float, float]:
    """Return the log density at points from 0 in the direction of `step`, until it has fallen by `DEPTH`.

    It must be 0 at the origin. Steps grow where it is flat and shrink where it is steep.
    """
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


class AxisProfile:
    """The density interpolated along one axis, and a proposal with heavier tails for importance sampling.

    Away from the axis the tails may hold far more mass. A lower `lightness` makes the proposal's tails heavier.
    """

    def __init__(self, values: dict[float, float], lightness: float) -> None:
        places, heights = np.array(sorted(values.items())).T
        # Each tail is extrapolated linearly in the log density, until its mass is negligible.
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
        """Return the proposal's quantiles at the standard normal scores z."""
        return np.interp(z, self._scores, self._quantiles)

    def log_weight(self, place: Floats) -> Floats:
        """Return the log ratio of the profile to the proposal."""
        return np.interp(place, self._grid, self._heights - self._heavier)

    def log_density(self, place: Floats) -> Floats:
        return np.interp(place, self._grid, self._heights)


_SAMPLE_SIZE = 4096  # of the importance sample; a larger one gives steadier quantiles and slower rounds
_CANDIDATES = 2048  # sample points from which new evaluations are chosen; more make the choice better and slower
_MOST_ROUNDS = 12  # limits the cost when the quantiles do not settle
_SETTLED = 0.05  # stop when a round moves the quantiles by fewer sds than this; less takes more rounds
_WATCHED = np.array([0.02, 0.16, 0.5, 0.84, 0.98])  # the quantiles that must settle
_NARROW = 0.12  # a narrower axis is treated as linear, which saves mixture components
_VAGUE = 0.2  # two wider axes can interact strongly, and earn an extra round
_NOISE = 1e-4  # the process's nugget; a larger one is better conditioned and interpolates less closely


class IntegrationDesign(NamedTuple):
    log_mass: float
    sample: Floats  # (k, m), an importance sample of the density
    sample_weights: Floats
    points: Floats  # (c, m), a few of the points at which the density was evaluated
    weights: Floats
    log_density: Callable[[Floats], Floats] = np.zeros_like  # the surrogate's, (k,), at any points (k, m)


def explore(
    log_density: Callable[[Floats], float], widths: Floats, warp: Callable[[Floats], Floats]
) -> IntegrationDesign:
    """Return the integration design of a density that is roughly standard normal.

    Its log must be 0 at the origin, and may be -inf elsewhere. `widths`, (m,), says how much a unit of each axis
    matters: along a narrow one everything is nearly linear, so fewer points are needed. `warp` maps to coordinates in
    which the axes interact smoothly, and keeps the origin.
    """
    size, is_wide = widths.size, widths > _NARROW
    step, axes = 1.0 if size == 1 else 1.75, np.eye(size)
    halves = parallel_map(
        lambda way: march(lambda t: log_density(t * axes[way[0]]), way[1]),
        [(j, length) for j in range(size) for length in (-step, step)],
    )
    lines = [halves[2 * j] | {0.0: 0.0} | halves[2 * j + 1] for j in range(size)]
    # A narrow axis needs no heavy tails. With many axes, they would make the importance weights too variable.
    lightness = np.where(is_wide & (size > 1), 3.0 if size == 2 else max(2.0, size / 2), 20.0)
    profiles = [
        AxisProfile(line if len(line) > 1 else line | {1e-3: 0.0}, own)
        for line, own in zip(lines, lightness, strict=True)
    ]
    surrogate = _Surrogate(profiles, widths, warp)
    on_axes = [(t * axes[j], value) for j, line in enumerate(lines) for t, value in line.items() if t]
    surrogate.learn(
        np.array([np.zeros(size), *(t for t, _ in on_axes)]), np.array([0, *(value for _, value in on_axes)])
    )
    # Two vague axes can hide mass in a corner, so one settled round is not enough.
    settled, enough = 0, 1 + int((widths > _VAGUE).sum() > 1)
    for round_ in range(_MOST_ROUNDS if size > 1 else 0):
        places, before = (
            surrogate.most_informative(2 * size) if round_ else surrogate.place(_corners(size)),
            surrogate.quantiles,
        )
        surrogate.learn(places, np.array(parallel_map(log_density, list(places))))
        settled = (
            settled + 1 if (abs(surrogate.quantiles - before) < _SETTLED * (before[3] - before[1]) / 2).all() else 0
        )
        if settled == enough:
            break
    # The weights are truncated (Ionides 2008), or one point on a ridge between the axes could hold a whole tail.
    weights = np.minimum(special.softmax(surrogate.log_weights), _SAMPLE_SIZE**-0.5)
    weights /= weights.sum()
    chosen, shares = _matching_moments(
        warp(surrogate.places), surrogate.values, warp(surrogate.sample), weights, is_wide
    )
    log_mass = special.logsumexp(surrogate.log_weights) + sum(profile.log_mass for profile in profiles)
    return IntegrationDesign(
        float(log_mass), surrogate.sample, weights, surrogate.places[chosen], shares, surrogate.log_density
    )


class _Surrogate:
    """The surrogate density, and its importance sample: the profiles' proposals at the normal scores z."""

    def __init__(self, profiles: list[AxisProfile], widths: Floats, warp: Callable[[Floats], Floats]) -> None:
        size = len(profiles)
        self._profiles, self.places, self.values = profiles, np.zeros((0, size)), np.zeros(0)
        self.z = special.ndtri(even_points(_SAMPLE_SIZE, size))
        self.sample, self._order = self.place(self.z), self.z.T.argsort()
        self._lightening = self._by_axis(AxisProfile.log_weight, self.sample).sum(axis=1) - np.log(_SAMPLE_SIZE)
        spreads = np.sqrt(special.softmax(self._lightening) @ np.square(warp(self.sample)))
        self._warp, self._stretch = warp, np.sqrt((2 * widths).clip(0.2, 1)) / spreads
        self._sample_inputs, self._links = self._inputs(self.sample), np.zeros((0, _SAMPLE_SIZE))

    def _inputs(self, places: Floats) -> Floats:
        """Return the process's inputs, (2, k, m): the scaled warped coordinates, and each profile's fall."""
        falls = -self._by_axis(AxisProfile.log_density, places)
        return np.stack([self._warp(places) * self._stretch, _SD_PER_FALL * falls.clip(0, 12)])

    def _by_axis(self, function: Callable[[AxisProfile, Floats], Floats], points: Floats) -> Floats:
        return np.column_stack([function(*pair) for pair in zip(self._profiles, points.T, strict=True)])

    def place(self, z: Floats) -> Floats:
        return self._by_axis(AxisProfile.place, z)

    def learn(self, places: Floats, values: Floats) -> None:
        """Add log densities, (k,), at points, (k, m). Refit the process to the remainders, and reweight the sample."""
        self.places, self.values = np.vstack([self.places, places]), np.append(self.values, values)
        product, inputs = self._by_axis(AxisProfile.log_density, self.places).sum(axis=1), self._inputs(self.places)
        remainders = _compressed(np.fmax(self.values - product, -40))
        self._root = linalg.cholesky(_kernel(inputs, inputs) + _NOISE * np.eye(remainders.size), lower=True)
        self._links = np.vstack([self._links, _kernel(self._inputs(places), self._sample_inputs)])
        self._loadings, self._highest = linalg.cho_solve((self._root, True), remainders), remainders.max() + _BOLDEST
        self._known = inputs
        self.log_weights = self._lightening + self._remainders(self._links)
        masses = special.softmax(self.log_weights)[self._order].cumsum(axis=1)
        ordered = np.take_along_axis(self.sample.T, self._order, axis=1)
        self.quantiles = np.transpose([np.interp(_WATCHED, *pair) for pair in zip(masses, ordered, strict=True)])

    def _remainders(self, links: Floats) -> Floats:
        """Return the process's means (k,) at points that have these covariances with the known ones."""
        return _expanded(np.minimum(self._loadings @ links, self._highest))

    def log_density(self, places: Floats) -> Floats:
        """Return the surrogate's log density, (k,), at points (k, m)."""
        remainders = self._remainders(_kernel(self._known, self._inputs(places)))
        return np.asarray(self._by_axis(AxisProfile.log_density, places).sum(axis=1) + remainders)

    def most_informative(self, count: int) -> Floats:
        """Choose points, (count, m), greedily by the process's variance times the density's mass."""
        some, chosen = slice(_CANDIDATES), []
        importance = np.exp(self.log_weights[some] - 0.15 * np.square(self.z[some]).sum(axis=1))
        x, known = self._sample_inputs[:, some], linalg.solve_triangular(self._root, self._links[:, some], lower=True)
        lengths = np.square(x).sum(axis=2)
        variance = (1 + _TILT * lengths[0] ** 2) * (1 + lengths[1]) - np.square(known).sum(axis=0)
        for _ in range(count):
            chosen.append(best := int((importance * variance).argmax()))
            link = (_kernel(x[:, [best]], x)[0] - known[:, best] @ known) / np.sqrt(abs(variance[best]) + _NOISE)
            known, variance, importance[best] = np.vstack([known, link]), variance - np.square(link), 0
        return self.sample[chosen]


# This weights the kernel's term in products of two inputs, which are the first thing that the profiles miss. A larger
# weight extrapolates such interactions further.
_TILT = 0.01
_SD_PER_FALL = 0.45  # how fast the process's sd grows as a profile falls; more sends more points to the tails
_BOLDEST = 0.5  # how far the process may rise above its data; more can find hidden mass, or invent it


def _kernel(first: Floats, second: Floats) -> Floats:
    """Return the covariances between two sets of inputs, by a Matérn 5/2 kernel. A smoother one would oscillate.

    The variance grows with each profile's fall, since off the axis that fall may be twice as deep, or absent.
    """
    (a, a_falls), (b, b_falls) = first, second
    products = a @ b.T
    squares = np.abs(np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * products)
    squares *= 5 / (2.5 + a.shape[1])
    distances = np.sqrt(squares)
    smooth = (1 + distances + squares / 3) * np.exp(-distances) + _TILT * np.square(products)
    return np.asarray(smooth * (1 + a_falls @ b_falls.T))


def _compressed(remainders: Floats) -> Floats:
    """Return the remainders with deep ones on a log scale. A cliff would make the process oscillate."""
    return np.where(remainders < -1, -1 - np.log(np.abs(remainders) + 1e-300), remainders)


def _expanded(compressed: Floats) -> Floats:
    """Invert `_compressed`."""
    return np.where(compressed < -1, -np.exp(np.minimum(-1 - compressed, 5)), compressed)


def _corners(size: int) -> Floats:
    """Return at most 4 · size corners of a cube, as rows, at the radius of a typical point."""
    rows = 1 << (size - 1).bit_length()
    signs = linalg.hadamard(rows)[:, :size].astype(np.float64)
    if size in (3, 4):  # so few axes can afford a design in which no two interactions are aliased
        signs = np.vstack([signs, signs * np.append(np.ones(size - 1), -1)])
    return np.unique(np.vstack([signs, -signs]), axis=0) * np.sqrt(1 + 2 / size)


def _matching_moments(
    known: Floats, values: Floats, sample: Floats, weights: Floats, is_wide: Mask
) -> tuple[Ints, Floats]:
    """Return indices into `known`, and positive weights with which those points best match the sample's moments.

    `known` is (j, m) with log densities `values`, (j,). `sample` is (k, m) with `weights`, (k,).
    """
    size, mean = sample.shape[1], weights @ sample
    sd = np.sqrt(weights @ np.square(sample - mean))
    if size <= 2:
        products = [p for degree in range(1, 1 + 8 // size) for p in combinations_with_replacement(range(size), degree)]
    else:
        products = [(j,) * degree for j in range(size) for degree in range(1, 5)] + [*combinations(range(size), 2)]
    products = [p for p in products if is_wide[list(p)].all() or (len(p) <= 2 and len(set(p)) == 1)]
    # Low moments get the most weight. Points far out in a tail are left out, so that none can dominate them.
    stress = np.array([100.0, *(4.0 ** (2 - len(product)) for product in products)])

    def moments(points: Floats) -> Floats:
        scores = ((points - mean) / sd).T.copy()
        return np.array([np.ones(len(points)), *(scores[list(product)].prod(axis=0) for product in products)])

    usable = np.flatnonzero(values > values.max() - 12 - size)
    design, wanted = stress[:, None] * moments(known[usable]), stress * (moments(sample) @ weights)
    shares = scipy.optimize.nnls(design, wanted, maxiter=100 * usable.size)[0]
    kept = shares > 1e-5
    return usable[kept], shares[kept] / shares[kept].sum()
