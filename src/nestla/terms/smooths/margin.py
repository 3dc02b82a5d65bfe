"""Read what a formula asks of a smooth's basis, one margin at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nestla.formula.options import Options, flag, items, positive, whole, word
from nestla.formula.tree import Node
from nestla.terms.smooths.thin_plate import polynomial_count
from nestla.terms.variables import underlying

OPTIONS = ("k", "knots", "bs", "degree", "penalty_order", "m", "periodic", "period")
# The most functions in one curve or surface. They are dense in H, so time grows as the cube of their number.
MAX_BASIS = 2_500
# The default size of an adaptive smooth, and its number of penalties, are mgcv's. More follow sharper changes in
# roughness, and are harder to estimate.
_ADAPTIVE_K = 40
_ADAPTIVE_PENALTIES = 5
_MOST_PENALTIES = 40
_READERS: dict[str, Callable[[Node], Any]] = {
    "k": whole(2, MAX_BASIS),
    "knots": whole(0, MAX_BASIS),
    "degree": whole(1, 7),
    "penalty_order": whole(1, 4),
    "m": whole(1, 4),
    "period": positive,
}
_BASES = ("ps", "cr", "cc", "cp", "tp")
_FOREIGN_OPTIONS = {"ps": (), "ad": (), "cc": (), "cr": ("degree",), "tp": ("degree", "knots")}


@dataclass(frozen=True)
class Margin:
    """The basis for one covariate, or for those of a thin plate. `k` counts its coefficients before centring."""

    nodes: tuple[Node, ...]
    basis: str  # "ps", "cc", "cr", "tp" or "ad"
    k: int
    k_is_given: bool
    degree: int = 3
    order: int = 2
    period: float | None = None
    penalty_count: int = 1  # of an adaptive smooth, each of which weighs a part of the range


def read_single(options: Options, nodes: Sequence[Node], default_k: int, basis: str | None) -> Margin:
    """Return the one margin of `s(...)`, whose `basis` has been read already."""
    if len(nodes) > 1:
        if basis not in (None, "tp") or options.given.keys() & {"periodic", "period"}:
            variables = ", ".join(node.text for node in nodes)
            raise options.call.error(
                f"s() of several covariates is a thin-plate spline. For other bases or a cycle write te({variables})."
            )
        basis = "tp"
    if basis == "tp":
        default_k = min(10 * 3 ** (len(nodes) - 1), 200)
    if basis == "ad":
        return _adaptive(options, nodes)
    return _read(options, [tuple(nodes)], [basis], default_k)[0]


def _adaptive(options: Options, nodes: Sequence[Node]) -> Margin:
    """Return the margin of an adaptive smooth. As in mgcv, its `m` is the number of its penalties."""
    for option in options.given.keys() & {"periodic", "period", "penalty_order", "fx"}:
        raise options.given[option].error(f"bs='ad' has no option '{option}'.")
    count = options.get("m", whole(1, _MOST_PENALTIES), _ADAPTIVE_PENALTIES)
    options.given.pop("m", None)
    return replace(_read(options, [tuple(nodes)], ["ad"], _ADAPTIVE_K)[0], penalty_count=count)


def read_product(options: Options, default_k: int) -> tuple[Margin, ...]:
    """Return a margin for each covariate of `te(...)` or `ti(...)`.

    The default is the natural spline, since five of those span four intervals. Five P-splines span only two, and cannot
    follow a peak.
    """
    nodes = options.call.positional
    usual = "ps" if options.given.keys() & {"knots", "degree", "penalty_order", "m"} else "cr"
    bases = [basis or usual for basis in options.each("bs", word(_BASES), len(nodes))]
    return _read(options, [(node,) for node in nodes], bases, default_k)


def read_basis(options: Options) -> str | None:
    """Return the `bs` option of `s(...)`, or None."""
    return options.each("bs", word((*_BASES, "ad", "re", "fs", "sz")), 1)[0]


def _read(
    options: Options, groups: Sequence[tuple[Node, ...]], bases: Sequence[str | None], default_k: int
) -> tuple[Margin, ...]:
    options.exclusive("k", "knots")
    options.exclusive("penalty_order", "m")
    each = {option: options.each(option, read, len(groups)) for option, read in _READERS.items()}
    margins = []
    for index, periodic in enumerate(_periodic(options, len(groups))):
        given = {option: values[index] for option, values in each.items() if values[index] is not None}
        basis = "cc" if periodic or bases[index] == "cp" else bases[index] or "ps"
        margins.append(_margin(options, groups[index], basis, given, default_k))
    if "period" in options.given and not any(margin.basis == "cc" for margin in margins):
        raise options.given["period"].error("A period needs periodic=true or bs='cc'.")
    return tuple(margins)


def _margin(options: Options, nodes: tuple[Node, ...], basis: str, given: dict[str, Any], default_k: int) -> Margin:
    for node in nodes:
        underlying(node)
    for option in _FOREIGN_OPTIONS[basis]:
        if option in given:
            raise options.given[option].error(f"'{option}' is an option of P-splines, and not of bs='{basis}'.")
    degree, k = given.get("degree", 3), given.get("k")
    order = given.get("penalty_order") or given.get("m") or (len(nodes) + 3) // 2
    if "knots" in given:
        k = given["knots"] + (2 if basis == "cr" else degree + 1)
    if basis == "cr" and order != 2:
        raise options.call.error("bs='cr' always penalises curvature. For a penalty of another order use bs='ps'.")
    if basis == "tp":
        if 2 * order <= len(nodes):
            raise options.call.error(f"A thin plate in {len(nodes)} covariates needs m={len(nodes) // 2 + 1} or more.")
        if (k or default_k) <= (free := polynomial_count(len(nodes), order)):
            raise options.call.error(f"This thin plate has {free} unpenalised functions, so k must be above {free}.")
    return Margin(nodes, basis, k or default_k, k is not None, degree, order, given.get("period"))


def _periodic(options: Options, count: int) -> list[bool]:
    """Return whether each margin is periodic. The option is one flag for all, a flag for each, or their indices."""
    if "periodic" not in options.given:
        return [False] * count
    nodes = items(options.given["periodic"])
    if all(node.kind == "number" for node in nodes):
        places = [whole(0, count - 1)(node) for node in nodes]
        return [index in places for index in range(count)]
    return [bool(value) for value in options.each("periodic", flag, count)]
