"""The layouts of the calibration matrix: a study's covariates and the true effects of its terms, for any family.

Every layout has a covariate `w` with a true slope, and a treatment `arm` with no effect. Its last row is withheld from
the fit, to be predicted. Random effects are drawn afresh in every simulation.
"""

from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.signal import lfilter
from scipy.spatial.distance import cdist
from scipy.special import k1

Generator = np.random.Generator


class Marker(NamedTuple):
    """A Gaussian response with rows of its own, whose `term` the study copies."""

    columns: dict[str, np.ndarray]
    term: str
    multiplier: float  # the true one


class Layout(NamedTuple):
    columns: dict[str, np.ndarray]
    terms: tuple[str, ...] = ()  # beyond w and arm
    effect: Any = 0.0  # the true sum of those terms in each row
    contrasted: str = "w"  # the column that the contrast changes
    banded: str | None = None  # the term whose band should hold `effect`
    sd: float | None = None  # the true sd(1|g)
    options: Mapping[str, Any] = MappingProxyType({})
    marker: Marker | None = None
    area: tuple[dict[str, np.ndarray], np.ndarray] | None = None  # places to total over, and the effect at each
    icc: float | None = None  # the true intraclass correlation of the only grouping


def alternating(count: int) -> np.ndarray:
    """Return the two arms in turn. They are ±0.5, so that random effects of `arm` are symmetric between them."""
    return np.arange(count) % 2 - 0.5


def rows(count: int, rng: Generator) -> Layout:
    return Layout({"arm": alternating(count + 1)})


def weighted_rows(count: int, rng: Generator) -> Layout:
    """Return rows with inverse-probability weights, which are independent of the response."""
    columns = {"arm": alternating(count + 1), "weight": 1 / rng.uniform(0.05, 0.3, count + 1)}
    return Layout(columns, options={"weights": "weight"})


def clusters(sizes: list[int], rng: Generator, sd: float = 0.7) -> Layout:
    """Return a trial that randomises whole clusters. The withheld row belongs to a new cluster."""
    g = np.repeat(np.arange(len(sizes) + 1), [*sizes, 1])
    return Layout({"g": g, "arm": g % 2 - 0.5}, ("(1|g)",), rng.normal(0, sd, g.max() + 1)[g], "arm", sd=sd)


def groups(count: int, size: int, rng: Generator, sd: float = 1.0) -> Layout:
    """Return equal groups, each in one arm. The withheld row belongs to the first group."""
    g = np.append(np.arange(count).repeat(size), 0)
    return Layout({"g": g, "arm": g % 2 - 0.5}, ("(1|g)",), rng.normal(0, sd, count)[g], sd=sd)


def copied_groups(count: int, size: int, multiplier: float, rng: Generator) -> Layout:
    """Return equal groups whose effects are a multiple of those on a marker, which has four rows in each."""
    own, g = groups(count, size, rng), np.arange(count).repeat(4)
    marker = Marker({"g": g, "y": rng.normal(own.effect[g * size], 0.7)}, "(1|g)", multiplier)
    return Layout(own.columns, ("copy(marker, (1|g))",), multiplier * own.effect, marker=marker)


def copied_smooth(count: int, multiplier: float, rng: Generator) -> Layout:
    """Return a multiple of a marker's curve. The marker has as many rows, at other places."""
    x, elsewhere = rng.uniform(size=(2, count + 1))
    marker = Marker({"x": elsewhere, "y": rng.normal(np.sin(5 * elsewhere), 0.5)}, "s(x)", multiplier)
    columns = {"x": x, "arm": alternating(count + 1)}
    return Layout(columns, ("copy(marker, s(x))",), multiplier * np.sin(5 * x), marker=marker)


def split_plot(blocks: int, size: int, rng: Generator) -> Layout:
    """Return blocks of two whole plots, one in each arm, within which `w` varies."""
    plot = np.append(np.arange(2 * blocks).repeat(size), 0)
    effect = rng.normal(0, 0.7, blocks)[plot // 2] + rng.normal(0, 0.6, 2 * blocks)[plot]
    return Layout({"g": plot // 2, "arm": plot % 2 - 0.5}, ("(1|g)", "(1|g:arm)"), effect, "arm")


def random_slopes(count: int, size: int, rng: Generator) -> Layout:
    """Return groups with rows in both arms, in which the effect of `arm` varies around zero."""
    g = np.append(np.arange(count).repeat(size), 0)
    arm, (intercepts, slopes) = alternating(g.size), rng.normal(0, [[0.7], [0.9]], (2, count))
    return Layout({"g": g, "arm": arm}, ("(1 + arm|g)",), intercepts[g] + slopes[g] * arm, "arm")


def crossed(subjects: int, items: int, rng: Generator) -> Layout:
    """Return a row for each subject and item. Each item is in one arm."""
    g, h = np.divmod(np.append(np.arange(subjects * items), 0), items)
    effect = rng.normal(0, 0.8, subjects)[g] + rng.normal(0, 0.6, items)[h]
    return Layout({"g": g, "h": h, "arm": h % 2 - 0.5}, ("(1|g)", "(1|h)"), effect, "arm")


def smooth(count: int, amplitude: float, rng: Generator, null: bool = True) -> Layout:
    """Return a wave on a trend in `x`, centred over the fitted rows as `s(x)` is. With `null`, s(u) has no effect."""
    x, u = rng.uniform(size=(2, count + 1))
    curve = amplitude * (np.sin(5 * x) + x)
    terms = ("s(x)", "s(u)") if null else ("s(x)",)
    return Layout({"x": x, "u": u, "arm": alternating(count + 1)}, terms, curve - curve[:-1].mean(), banded="s(x)")


def autoregression(count: int, rng: Generator, rho: float = 0.7, sd: float = 0.8) -> Layout:
    """Return a stationary series whose arm changes every ten steps. The withheld row is a forecast."""
    t, shocks = np.arange(count + 1), rng.normal(0, sd, count + 1)
    shocks[1:] *= np.sqrt(1 - rho**2)
    series = lfilter([1], [1, -rho], shocks)
    return Layout({"t": t, "arm": t // 10 % 2 - 0.5}, ("ar1(t)",), series, "arm", "ar1(t)")


def random_walk(count: int, rng: Generator) -> Layout:
    """Return a random walk, centred over the fitted rows as `rw1(t)` is. The withheld row is a forecast."""
    t, walk = np.arange(count + 1), rng.normal(0, 0.15, count + 1).cumsum()
    return Layout({"t": t, "arm": t // 10 % 2 - 0.5}, ("rw1(t)",), walk - walk[:-1].mean(), "arm", "rw1(t)")


@cache
def lattice(side: int) -> tuple[sparse.csr_array, np.ndarray]:
    """Return a square lattice's adjacency matrix, and a root of the covariance of a Besag field that sums to zero."""
    path = sparse.eye_array(side, k=1) + sparse.eye_array(side, k=-1)
    graph = sparse.csr_array(sparse.kronsum(path, path))
    values, vectors = np.linalg.eigh(np.diag(graph.sum(axis=1)) - graph.toarray())
    # The symmetric root does not depend on which eigenvectors LAPACK picks for a repeated eigenvalue.
    return graph, vectors[:, 1:] / np.sqrt(values[1:]) @ vectors[:, 1:].T


def areas(side: int, rng: Generator) -> Layout:
    """Return a row for each area of a lattice, with a Besag field. The western half is in one arm."""
    (graph, root), area = lattice(side), np.append(np.arange(side**2), rng.integers(side**2))
    field, columns = root @ rng.normal(0, 0.6, side**2), {"area": area, "arm": (area % side < side / 2) - 0.5}
    return Layout(
        columns, ("besag(area, graph=map)",), field[area], banded="besag(area)", options={"graphs": {"map": graph}}
    )


def mixed_areas(side: int, rng: Generator) -> Layout:
    """Return those areas, each with noise of its own as well, which `bym2` describes."""
    smooth, term = areas(side, rng), "bym2(area, graph=map)"
    effect = 1.5 * smooth.effect + rng.normal(0, 1.0, side**2)[smooth.columns["area"]]
    return smooth._replace(terms=(term,), effect=effect, banded="bym2(area)")


def replicated(times: int, layout: Callable[[Generator], Layout], rng: Generator) -> Layout:
    """Return a layout in which each row but the withheld one occurs several times."""
    once = layout(rng)
    rows = np.append(np.arange(once.effect.size - 1).repeat(times), -1)
    return once._replace(columns={name: own[rows] for name, own in once.columns.items()}, effect=once.effect[rows])


def transect(count: int, rng: Generator) -> Layout:
    """Return scattered points on a line, in a Matérn field of smoothness 1.5 whose range is 0.3 of the line."""
    x = rng.uniform(size=count + 1)
    distances = np.abs(x - x[:, None]) * np.sqrt(12) / 0.3
    root = np.linalg.cholesky((1 + distances) * np.exp(-distances) + 1e-9 * np.eye(x.size))
    return Layout(
        {"x": x, "arm": alternating(x.size)}, ("matern(x)",), root @ rng.normal(size=x.size), banded="matern(x)"
    )


def _field_at(points: np.ndarray, sd: float, rng: Generator) -> np.ndarray:
    """Return an exact Matérn field of smoothness 1, whose range is 0.4 of the unit square."""
    distances = cdist(points, points).clip(1e-12) * np.sqrt(8) / 0.4
    return np.linalg.cholesky(distances * k1(distances) + 1e-9 * np.eye(len(points))) @ rng.normal(0, sd, len(points))


def field(count: int, rng: Generator) -> Layout:
    """Return scattered points in a field. The area is a grid over a quarter of it, where no row lies exactly."""
    grid = np.mgrid[0.03:0.5:0.06, 0.03:0.5:0.06].reshape(2, -1).T
    points = rng.uniform(size=(count + 1, 2))
    effect, on_grid = np.split(_field_at(np.vstack([points, grid]), 0.8, rng), [count + 1])
    columns, term = {"east": points[:, 0], "north": points[:, 1], "arm": alternating(count + 1)}, "matern(east, north)"
    return Layout(columns, (term,), effect, banded=term, area=({"east": grid[:, 0], "north": grid[:, 1]}, on_grid))


def varying_slope(count: int, rng: Generator) -> Layout:
    """Return scattered points at which the slope of `c` is a field."""
    points, c = rng.uniform(size=(count + 1, 2)), rng.normal(size=count + 1)
    columns = {"east": points[:, 0], "north": points[:, 1], "c": c, "arm": alternating(count + 1)}
    term = "matern(east, north, by=c)"
    return Layout(columns, (term,), c * _field_at(points, 0.6, rng), banded=term)
