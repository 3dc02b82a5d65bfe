"""Code parametric terms as columns, in formulaic's order and under its names.

The engines get each column with its covariates scaled, and centred wherever the model does not depend on their origin.
`report` maps the coefficients of those columns to the user's units.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations, product
from typing import Self

import numpy as np
from scipy import sparse

from nestla.data.table import Table
from nestla.errors import CompilationError
from nestla.formula.algebra import Product
from nestla.formula.expressions import can_evaluate
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, Ints, require, require_shape
from nestla.numerics.design.strips import Strip
from nestla.numerics.runtime.memory import require_memory
from nestla.terms.contrasts import CONTRASTS
from nestla.terms.training import Training
from nestla.terms.variables import BASIS_FUNCTIONS, FACTOR_FUNCTIONS, Covariate, Factor, basis_columns

# The most columns of fixed effects. More are nearly always a mistake, and would exhaust memory before saying so.
MAX_COLUMNS = 200_000
# A model with at most this many columns holds its indicators dense, which multiplies faster but stores zeros.
_DENSE_MODEL = 12
# In a larger model, so does a term with at most this many columns.
_DENSE_TERM = 2
# A covariate is replaced by its residual on the earlier ones if that is below this share of its size. A larger share
# would condition more designs better, and cost each of them a pass over the rows.
_COLLINEAR = 1e-3
# Below this share it is left to be dropped as aliased. A smaller share would keep columns that differ only by rounding.
_ALIASED = 3e-7
# This many rows show whether that pass is needed. More would spare some needless passes, and slow every small fit.
_SCREENING_ROWS = 500

Monomial = frozenset[tuple[Node, int]]  # expressions and their powers
Atom = tuple[Factor, int]  # a factor and one of its levels
Cell = frozenset[Atom]


@dataclass(frozen=True)
class Contrast:
    """A factor within a term. Unless it is `full`, its reference level has no column.

    Under other contrasts than treatment ones, the remaining levels only number the columns.
    """

    factor: Factor
    full: bool

    @property
    def levels(self) -> list[int]:
        return [i for i in range(len(self.factor.levels)) if self.full or i != self.factor.reference]

    @property
    def matrix(self) -> sparse.csr_array:
        """Return the value (levels, columns) of each reported column at each level."""
        if self.is_indicators:
            return sparse.eye_array(len(self.factor.levels), format="csr")[:, self.levels]
        return sparse.csr_array(_coded(self.factor)[:, 1:])

    @property
    def is_indicators(self) -> bool:
        return self.full or not self.factor.contrasts

    def entries(self, codes: Ints) -> Iterator[tuple[Ints | int, Floats | float]]:
        """Yield places among the columns, and the values there, for rows with these levels (n,)."""
        reference = self.factor.reference
        if self.full:
            yield codes, 1.0
        elif self.is_indicators:
            yield np.maximum(codes - (codes >= reference), 0), 1.0 * (codes != reference)
        else:
            yield from enumerate(_coded(self.factor)[codes, 1:].T)

    def parts(self, level: int) -> list[tuple[Atom | None, float]]:
        """Return one column as a weighted sum of the factor's contrasts and of the constant, which is None."""
        factor = self.factor
        if self.full and factor.contrasts:
            weights = _indicators(factor)[:, level].tolist()
            return [((factor, index) if index else None, weight) for index, weight in enumerate(weights)]
        if level != factor.reference:
            return [((factor, level), 1)]
        return [(None, 1), *(((factor, other), -1) for other in Contrast(factor, False).levels)]

    def weights(self, level: int) -> list[tuple[Atom, float]]:
        """Return the weight of one column in each of the factor's contrasts that it is part of."""
        if self.full and self.factor.contrasts:
            return [((self.factor, index), own) for index, own in enumerate(_coded(self.factor)[level]) if index]
        return [((self.factor, level), 1)]

    def names(self) -> list[str]:
        labels = self.factor.labels()
        if self.factor.contrasts and not self.full:
            return [f"{self.factor.name}[{name}]" for name in CONTRASTS[self.factor.contrasts].names(labels)]
        return [f"{self.factor.name}[{'' if self.full else 'T.'}{labels[i]}]" for i in self.levels]

    def __len__(self) -> int:
        return len(self.factor.levels) - (not self.full)


@lru_cache(maxsize=16)
def _coded(factor: Factor) -> Floats:
    """Return the constant and then the contrasts, (levels, levels), of a factor without treatment contrasts."""
    count = len(factor.levels)
    require_memory(4 * count**2, f"'{factor.name}', whose contrasts are dense,")
    return np.column_stack([np.ones(count), CONTRASTS[str(factor.contrasts)].matrix(count)])


@lru_cache(maxsize=16)
def _indicators(factor: Factor) -> Floats:
    """Return the weights by which those columns add up to each level's indicator."""
    return np.asarray(np.linalg.inv(_coded(factor)))


Part = Contrast | tuple[Covariate, ...]


@dataclass(frozen=True)
class Run:
    """The columns of one product of covariates, which has a column for each cell of some factors."""

    contrasts: tuple[Contrast, ...]
    powers: Monomial
    first: int
    strides: tuple[int, ...]

    def cells(self) -> Iterator[tuple[Cell, int]]:
        """Yield each cell with the index of its column."""
        factors = [contrast.factor for contrast in self.contrasts]
        for choice in product(*(enumerate(contrast.levels) for contrast in self.contrasts)):
            column = self.first + sum(stride * place for stride, (place, _) in zip(self.strides, choice, strict=True))
            yield frozenset(zip(factors, (level for _, level in choice), strict=True)), column

    def columns(self) -> Ints:
        """Return the column of every cell, (width,)."""
        columns = np.array([self.first])
        for contrast, stride in zip(self.contrasts, self.strides, strict=True):
            columns = np.add.outer(columns, stride * np.arange(len(contrast))).ravel()
        return columns

    @property
    def width(self) -> int:
        return math.prod(map(len, self.contrasts))


class _Columns:
    """The names, runs and covariates of the columns that have been coded so far."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.runs: list[Run] = []
        self.covariates: dict[Node, Covariate] = {}

    def add(self, parts: Sequence[Part]) -> None:
        """Add the columns of the product of some parts, of which the first varies fastest."""
        sizes = [len(part) for part in parts]
        if len(self.names) + math.prod(sizes) > MAX_COLUMNS:
            term = ":".join(part.factor.name if isinstance(part, Contrast) else part[0].name for part in parts)
            raise CompilationError(
                f"'{term}' has {math.prod(sizes):,} columns, and the limit for fixed effects is "
                f"{MAX_COLUMNS:,}. A factor with so many levels is better a random effect."
            )
        if 0 in sizes:
            return
        strides = [math.prod(sizes[:index]) for index in range(len(parts))]
        contrasts = {index: part for index, part in enumerate(parts) if isinstance(part, Contrast)}
        numeric = {index: part for index, part in enumerate(parts) if not isinstance(part, Contrast)}
        for choice in product(*map(enumerate, numeric.values())):
            first = len(self.names) + sum(strides[i] * place for i, (place, _) in zip(numeric, choice, strict=True))
            powers: Counter[Node] = Counter()
            for _, covariate in choice:
                base, power = _base_and_power(covariate)
                self.covariates.setdefault(base.expression, base)
                powers[base.expression] += power
            steps = tuple(strides[index] for index in contrasts)
            self.runs.append(Run(tuple(contrasts.values()), frozenset(powers.items()), first, steps))
        names = [part.names() if isinstance(part, Contrast) else [c.name for c in part] for part in parts]
        self.names += [":".join(reversed(choice)) or "Intercept" for choice in product(*reversed(names))]


class Coding:
    """The columns of some parametric terms, learned from the training rows."""

    remoteness = 0.0  # the largest squared distance of a covariate from zero, in its own standard deviations

    def __init__(
        self,
        names: list[str],
        terms: list[str],
        factors: list[Factor],
        covariates: Iterable[Covariate],
        standards: Mapping[Run, Mapping[Node, tuple[float, float]]],
        rotation: Floats | None = None,
    ) -> None:
        """Take each column's name and term, and for each run the origin and unit of each of its covariates.

        A `rotation` is an upper triangular matrix that multiplies the columns which involve no factor.
        """
        self.names, self.terms, self.factors, self.standards = names, terms, factors, standards
        self.covariates = {covariate.expression: covariate for covariate in covariates}
        self.size, self.runs = len(names), list(standards)
        require(len(terms) == self.size == sum(run.width for run in self.runs), "each column needs a name and a term")
        self._spanning = _spanning_runs(self.runs)
        self._is_dense, counts = np.full(self.size, self.size <= _DENSE_MODEL), np.zeros(self.size, dtype=np.int64)
        for run, own in standards.items():
            counts[columns := run.columns()] += 1
            self._is_dense[columns] |= run.width <= _DENSE_TERM or _is_coded(run)
            is_shifted = any(origin for origin, _ in own.values())
            require(not is_shifted or _is_shiftable(run, self._spanning), "a covariate cannot be centred")
        require(counts.all(), "each column must belong to one product")
        self.rotation = rotation
        if rotation is not None:
            require_shape(rotation, len(self._plain_runs), len(self._plain_runs))

    @classmethod
    def learn(cls, terms: Sequence[Product], data: Training, centre: bool = True) -> Self:
        """Return the columns of some terms. With `centre`, covariates are centred wherever the model allows."""
        variables = {node: _learn(node, data) for node in dict.fromkeys(n for term in terms for n in term)}
        found, column_terms, spanned = _Columns(), list[str](), set[frozenset[Node]]()
        for term in terms:
            for parts in _full_rank_parts(term, variables, spanned):
                found.add(parts)
            column_terms += [term_name(term)] * (len(found.names) - len(column_terms))
        moments = dict(zip(found.covariates, data.moments(*found.covariates), strict=True))
        spanning = _spanning_runs(found.runs)
        standards = {run: _standards(run, moments, centre and _is_shiftable(run, spanning)) for run in found.runs}
        factors = [variable for variable in variables.values() if isinstance(variable, Factor)]
        coding = cls(found.names, column_terms, factors, found.covariates.values(), standards)
        coding.remoteness = max(((mean / sd) ** 2 for mean, sd in moments.values() if sd), default=0.0)
        return coding

    def orthogonalise(self, data: Training) -> None:
        """Replace each nearly collinear covariate by its standardised residual on the earlier ones, by QR.

        Cross products square the condition number, so a cubic in calendar years would otherwise keep few digits.
        """
        if sum(bool(run.powers) and not run.contrasts for run in self.runs) < 2:
            return

        def triangle(rows: Table, counts: Floats | float = 1.0) -> Floats:
            roots = np.broadcast_to(np.sqrt(counts), len(rows))
            columns = [roots * values for run, values in self._values(rows) if not run.contrasts]
            return _triangle(np.column_stack(columns))

        sample = triangle(data.observed.sample(1 + len(data.observed) // _SCREENING_ROWS))
        if (np.abs(sample.diagonal()) > 3 * _COLLINEAR * np.linalg.norm(sample, axis=0)[: len(sample)]).all():
            return
        columns = data.over_chunks(triangle, lambda *two: _triangle(np.vstack(two)))
        rotation, kept = np.eye(columns.shape[1]), list[int]()
        for j, column in enumerate(columns.T):
            earlier = columns @ rotation[:, kept]
            weights = np.linalg.lstsq(earlier, column)[0]
            share = np.linalg.norm(column - earlier @ weights) / (np.linalg.norm(column) or 1)
            if _ALIASED < share < _COLLINEAR:
                rotation[:, j] = (rotation[:, j] - rotation[:, kept] @ weights) / share
                self.rotation = rotation
            kept += [j] * bool(share > _ALIASED)

    @property
    def _plain_runs(self) -> list[Run]:
        """Return the runs that involve no factor. Each is one dense column."""
        return [run for run in self.runs if not run.contrasts]

    def _columns_of(self, contrasts: Sequence[Contrast], cell: Cell, powers: Monomial) -> Iterator[tuple[int, float]]:
        """Yield the columns, with their weights, that add up to one cell of some contrasts times a monomial."""
        levels = dict(cell)
        for choice in product(*(contrast.parts(levels[contrast.factor]) for contrast in contrasts)):
            reduced = frozenset(atom for atom, _ in choice if atom)
            factors = frozenset(factor for factor, _ in reduced)
            weight = math.prod(weight for _, weight in choice)
            for column, own in self._cells_by(self._spanning[factors, powers], factors)[reduced]:
                yield column, weight * own

    @cached_property
    def _cells(self) -> dict[tuple[Run, frozenset[Factor]], dict[Cell, list[tuple[int, float]]]]:
        return {}

    def _cells_by(self, run: Run, factors: frozenset[Factor]) -> dict[Cell, list[tuple[int, float]]]:
        """Return the weighted columns of a run that add up to each product of the contrasts of some of its factors."""
        if (run, factors) not in self._cells:
            grouped = self._cells[run, factors] = defaultdict(list)
            contrasts = {contrast.factor: contrast for contrast in run.contrasts if contrast.factor in factors}
            for cell, column in run.cells():
                for choice in product(*(contrasts[f].weights(level) for f, level in cell if f in contrasts)):
                    grouped[frozenset(atom for atom, _ in choice)].append((column, math.prod(w for _, w in choice)))
        return self._cells[run, factors]

    def report(self) -> sparse.csr_array:
        """Return the matrix (p, p) that maps the engines' coefficients to the user's."""
        entries: list[tuple[int, int, float]] = []
        for run, standards in self.standards.items():
            scale = math.prod(standards[node][1] ** -power for node, power in run.powers)
            shifts = [
                (
                    lower,
                    ways
                    * math.prod(
                        (-standards[node][0]) ** (power - dict(lower).get(node, 0)) for node, power in run.powers
                    ),
                )
                for lower, ways in _lower_monomials(run.powers)
            ]
            for cell, column in run.cells():
                entries.append((column, column, scale))
                for lower, shift in shifts:
                    if shift:
                        parts = self._columns_of(run.contrasts, cell, lower)
                        entries += [(row, column, weight * shift * scale) for row, weight in parts]
        rows, cols, values = np.array(entries).reshape(-1, 3).T
        report = sparse.csr_array((values, (rows.astype(int), cols.astype(int))), shape=(self.size, self.size))
        if self.rotation is None:
            return report
        plain, rotation = [run.first for run in self._plain_runs], sparse.eye_array(self.size, format="lil")
        rotation[np.ix_(plain, plain)] = self.rotation
        return report @ rotation.tocsr()

    def varying_shares(self, data: Training) -> list[float]:
        """Return, for each column, the product of its covariates' variances once they are in the columns' units."""
        sds = {node: sd for node, (_, sd) in zip(self.covariates, data.moments(*self.covariates), strict=True)}
        shares = np.ones(self.size)
        for run, standards in self.standards.items():
            ratios = ((sds[node] / standards[node][1] or 1) ** power for node, power in run.powers)
            shares[run.columns()] = math.prod(ratios) ** 2
        return shares.tolist()

    def constant(self) -> Floats:
        """Return the coefficients (p,) that give 1 in every row, or zeros if there are none."""
        coefficients = np.zeros(self.size)
        if (frozenset(), frozenset()) in self._spanning:
            coefficients[[column for column, _ in self._columns_of((), frozenset(), frozenset())]] = 1
        return coefficients

    def strips(self, table: Table, all_dense: bool = False) -> list[Strip]:
        """Return the design (n, p). Adjacent narrow runs share a dense strip, and a wide run has one entry per row."""
        is_dense = np.ones(self.size, dtype=bool) if all_dense else self._is_dense
        place = np.cumsum(is_dense) - 1
        dense, rows, strips = np.zeros((len(table), place[-1] + 1)), np.arange(len(table)), []
        # A table lacks the columns of terms that are left out of a prediction. Any value serves for those.
        codes = {f: f.codes(table) if can_evaluate(f.expression, table) else 0 * rows for f in self.factors}
        for run, values in self._values(table):
            if not run.contrasts:
                dense[:, place[run.first]] = values
                continue
            for choice in product(*(contrast.entries(codes[contrast.factor]) for contrast in run.contrasts)):
                column, own = np.full(len(table), run.first), values
                for (places, entries), stride in zip(choice, run.strides, strict=True):
                    column, own = column + stride * places, own * entries
                if is_dense[run.first]:
                    dense[rows, place[column]] = own
                else:
                    strips.append(Strip(column, np.broadcast_to(own, len(table))[:, None]))
        if self.rotation is not None:
            plain = place[[run.first for run in self._plain_runs]]
            dense[:, plain] = dense[:, plain] @ self.rotation
        padded = np.concatenate([[False], is_dense, [False]])
        edges = np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).tolist()
        return [Strip(start, dense[:, place[start] : place[start] + stop - start]) for start, stop in edges] + strips

    def _values(self, table: Table) -> Iterator[tuple[Run, Floats | float]]:
        """Yield each run with the product (n,) of its standardised covariates."""
        covariates = {n: c.values(table) if can_evaluate(n, table) else 0.0 for n, c in self.covariates.items()}
        for run, standards in self.standards.items():
            values: Floats | float = 1.0
            for node, power in run.powers:
                values = values * ((covariates[node] - standards[node][0]) / standards[node][1]) ** power
            yield run, values


def _triangle(matrix: Floats) -> Floats:
    """Return the R of the QR factorisation of `matrix` (n, k), which has the same cross products."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def term_name(term: Product) -> str:
    return ":".join(node.text for node in term) or "Intercept"


def _learn(node: Node, data: Training) -> Factor | tuple[Covariate, ...]:
    if node.function in BASIS_FUNCTIONS:
        return basis_columns(node, data)
    if node.function in FACTOR_FUNCTIONS:
        return Factor.learn(node, data)
    covariate = Covariate.learn(node, data)
    if node.function == "linear" or data.kind(covariate.expression) != "factor":
        return (covariate,)
    return Factor.learn_unless_quantity(node, data) or (covariate,)


def _full_rank_parts(
    term: Product, variables: dict[Node, Factor | tuple[Covariate, ...]], spanned: set[frozenset[Node]]
) -> Iterator[list[Part]]:
    """Yield the parts that code what a term adds to the space already `spanned`, and update `spanned`.

    A term spans one subspace for each subset of its factors. Two subspaces that differ by one factor are coded
    together, with that factor in full.
    """
    factors = [node for node in term if isinstance(variables[node], Factor)]
    covariates = frozenset(term) - frozenset(factors)
    if len(factors) > 10:
        raise CompilationError(f"An interaction may have 10 factors, and '{':'.join(n.text for n in term)}' has more.")
    merged: list[dict[Node, bool]] = []
    for subset in (subset for size in range(len(factors) + 1) for subset in combinations(factors, size)):
        if covariates.union(subset) in spanned:
            continue
        spanned.add(covariates.union(subset))
        coded = dict.fromkeys(subset, False)
        while found := _one_factor_short(coded, merged):
            merged.remove(found[0])
            coded[found[1]] = True
        merged.append(coded)
    for coded in merged:
        chosen = ((node, variables[node]) for node in term if node in coded or node in covariates)
        yield [Contrast(v, coded[node]) if isinstance(v, Factor) else v for node, v in chosen]


def _one_factor_short(coded: dict[Node, bool], earlier: list[dict[Node, bool]]) -> tuple[dict[Node, bool], Node] | None:
    for other in earlier:
        extra = coded.items() - other.items()
        if len(extra) == 1 and len(coded) == len(other) + 1 and not next(iter(extra))[1]:
            return other, next(iter(extra))[0]
    return None


def _base_and_power(covariate: Covariate) -> tuple[Covariate, int]:
    """Read `I(x**2)` as x and the power 2, so that a polynomial can be centred whatever the origin of x."""
    node = covariate.expression
    while node.function == "I" or node.kind in ("()", "{}"):
        node = node.args[0]
    if node.kind == "**" and node.args[1].kind == "number" and node.args[1].value in range(2, 11):
        return Covariate(node.args[0].text, node.args[0]), int(node.args[1].value)
    return covariate, 1


def _is_coded(run: Run) -> bool:
    """Return whether all of a run's factors have contrasts that are not indicators, so that it has few zeros."""
    return not any(contrast.is_indicators for contrast in run.contrasts)


def _spans(run: Run) -> Iterator[frozenset[Factor]]:
    """Yield the sets of factors whose contrasts lie in the span of a run's indicators."""
    options = [[(c.factor,), ()] if c.full else [(c.factor,)] for c in run.contrasts]
    return (frozenset(factor for chosen in choice for factor in chosen) for choice in product(*options))


def _spanning_runs(runs: Sequence[Run]) -> dict[tuple[frozenset[Factor], Monomial], Run]:
    return {(factors, run.powers): run for run in reversed(runs) for factors in _spans(run)}


def _is_shiftable(run: Run, spanning: Mapping[tuple[frozenset[Factor], Monomial], Run]) -> bool:
    """Return whether the model spans every column that appears when the run's covariates are shifted."""
    return all((factors, lower) in spanning for factors in _spans(run) for lower, _ in _lower_monomials(run.powers))


def _lower_monomials(powers: Monomial) -> Iterator[tuple[Monomial, int]]:
    """Yield the lower-order monomials in the expansion of a shifted monomial, with their binomial coefficients."""
    for choice in product(*([(node, k, math.comb(power, k)) for k in range(power + 1)] for node, power in powers)):
        lower = frozenset((node, k) for node, k, _ in choice if k)
        if lower != powers:
            yield lower, math.prod(ways for _, _, ways in choice)


def _standards(run: Run, moments: dict[Node, tuple[float, float]], centred: bool) -> dict[Node, tuple[float, float]]:
    """Return the origin and unit of each of a run's covariates."""
    standards = {}
    for node, _ in run.powers:
        mean, sd = moments[node]
        standards[node] = (mean, sd or abs(mean) or 1.0) if centred else (0.0, math.hypot(mean, sd) or 1.0)
    return standards


INTERCEPT = Coding(["Intercept"], ["Intercept"], [], [], {Run((), frozenset(), 0, ()): {}})
