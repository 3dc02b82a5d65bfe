"""The saved form of what families and terms are both made of: expressions, priors, hyperparameters and matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from scipy import sparse

from nestla.errors import ModelValidationError
from nestla.formula.expressions import checked, checked_response
from nestla.formula.tree import Node
from nestla.numerics.arrays import require
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.numerics.runtime.memory import require_memory
from nestla.parameters.declared import ESTIMATE, Code, Estimate, Hyperparameter
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import Decay, Interval, LogVariance, SpacedCorrelation, Unbounded
from nestla.priors import (
    LKJ,
    GaussianPrior,
    HalfNormal,
    HalfStudentT,
    Horseshoe,
    LaplacePrior,
    PCBYM2Phi,
    PCPrecision,
    PCRange,
    Prior,
    StudentTPrior,
)
from nestla.storage.schema import (
    COUNT,
    EXTENDED,
    FLAG,
    INCREASING,
    INDICES,
    NUMBER,
    POSITIVE,
    TEXT,
    VECTOR,
    Array,
    Converted,
    Either,
    Fields,
    ListOf,
    Record,
    Type,
    choice,
    itself,
    whole,
)
from nestla.terms.spatial.field_parameters import AnisotropyPrior
from nestla.terms.spatial.mixing_prior import MixingPrior


@dataclass(frozen=True)
class UnsavedPrior:
    """What a loaded model has in place of a prior of the user's own class, which is code."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def logpdf(self, value: float) -> float:
        raise ModelValidationError(f"The prior {self.description} was not saved with the model. Fit it again.")


# The fewest and most operands of each operator
_OPERANDS = {
    **dict.fromkeys(["name", "number", "string"], (0, 0)),
    **dict.fromkeys(["minus", "()", "{}", "keyword", "learned"], (1, 1)),
    **dict.fromkeys(["*", "/", "//", "%", "**", "&", "|", "==", "!=", "<", "<=", ">", ">=", "%in%"], (2, 2)),
    **dict.fromkeys(["call", "list"], (0, np.inf)),
    "+": (1, np.inf),
}


def _node(f: Fields) -> Node:
    operator, (fewest, most) = f["operator"], _OPERANDS[f["operator"]]
    require(fewest <= len(f["operands"]) <= most, f"'{operator}' has the wrong number of operands")
    require(isinstance(f["value"], str) != (operator == "number"), f"'{operator}' has the wrong type of value")
    return Node(operator, f["operands"], f["value"])


# Any part of a formula, such as `C(g, ref="b")`
SYNTAX = Either(name="expression")
SYNTAX.add(
    Record(
        "expression",
        Node,
        _node,
        '`value` is a column, a number, a quoted text, or the name of a function or keyword. A "learned" node holds '
        "the arithmetic that stands for a call such as `scale(x)`, whose text is its value.",
        operator=choice(*_OPERANDS)(lambda node: node.kind),
        value=(TEXT | NUMBER)(lambda node: node.value),
        operands=ListOf(SYNTAX)(lambda node: node.args),
    )
)
# One that can be computed from columns
EXPRESSION = Converted(SYNTAX, checked, itself, Node)
OUTCOME = Converted(SYNTAX, checked_response, itself, Node)
COLUMN = TEXT | EXPRESSION


def _levels(values: Any) -> pd.Index:
    levels = pd.Index(values if isinstance(values, np.ndarray) else list(values))
    require(len(levels) > 0 and levels.is_unique, "levels must be distinct, and there must be some")
    return levels


def _plain_levels(levels: pd.Index) -> Any:
    """Return levels in a form that can be saved. Any that are neither numbers nor times become their text."""
    values = levels.to_numpy()
    return values if values.dtype.kind in "biufMm" else values.tolist()


def _zone(name: str) -> str:
    pd.Timestamp(0, tz=name)
    return name


NAMES = ListOf(TEXT)
TIMES = Array("vector of numbers, booleans, dates or durations", "biufMm", 1)
LEVELS = Converted(TIMES | NAMES, _levels, _plain_levels, pd.Index, "levels")
# Each library prints its zones in a way of its own, and Arrow knows them all.
ZONE = Converted(TEXT, _zone, lambda zone: pyarrow.timestamp("us", zone).tz, name="time zone")


def _sparse_matrix(f: Fields) -> sparse.csr_array:
    require_memory(max(f["shape"]), "A matrix in this file")
    return sparse.coo_array((f["values"], (f["rows"], f["columns"])), shape=f["shape"]).tocsr()


SPARSE = Converted(
    Record(
        "sparse_matrix",
        sparse.coo_array,
        _sparse_matrix,
        shape=ListOf(COUNT, 2, 2)(lambda matrix: matrix.shape),
        rows=INDICES(lambda matrix: matrix.row),
        columns=INDICES(lambda matrix: matrix.col),
        values=VECTOR(lambda matrix: matrix.data),
    ),
    itself,
    lambda matrix: matrix.tocsr().tocoo(),
    sparse.sparray,
)
CODE = Record(
    "unsaved_function", Code, lambda f: Code(None, f["description"]), description=TEXT(lambda code: code.description)
)
MONOTONE_SPLINE = Record(
    "monotone_spline",
    MonotoneSpline,
    lambda f: MonotoneSpline(f["knots"], f["anchor"]),
    "Its integrated functions are zero at `anchor`.",
    knots=INCREASING(lambda spline: spline.knots),
    anchor=NUMBER(lambda spline: spline.anchor),
)

_PC_MIXING = Record(
    "pc_mixing",
    PCBYM2Phi,
    lambda f: PCBYM2Phi(f["upper"], f["alpha"]),
    upper=NUMBER(lambda prior: prior.upper),
    alpha=NUMBER(lambda prior: prior.alpha),
)
_DF, _PRIOR_SCALE = POSITIVE(lambda prior: prior.df), POSITIVE(lambda prior: prior.scale)
_LOCATION = NUMBER(lambda prior: prior.location)
MIXTURE_PRIORS = (
    Record(
        "student_t_prior",
        StudentTPrior,
        lambda f: StudentTPrior(f["df"], f["location"], f["scale"]),
        df=_DF,
        location=_LOCATION,
        scale=_PRIOR_SCALE,
    ),
    Record(
        "laplace_prior",
        LaplacePrior,
        lambda f: LaplacePrior(f["scale"], f["location"]),
        scale=_PRIOR_SCALE,
        location=_LOCATION,
    ),
    Record(
        "horseshoe",
        Horseshoe,
        lambda f: Horseshoe(f["expected_nonzero"]),
        expected_nonzero=(POSITIVE | None)(lambda prior: prior.expected_nonzero),
    ),
)
PRIOR = Either(
    *MIXTURE_PRIORS,
    Record("half_normal", HalfNormal, lambda f: HalfNormal(f["scale"]), scale=_PRIOR_SCALE),
    Record("half_student_t", HalfStudentT, lambda f: HalfStudentT(f["df"], f["scale"]), df=_DF, scale=_PRIOR_SCALE),
    Record("lkj", LKJ, lambda f: LKJ(f["eta"]), eta=POSITIVE(lambda prior: prior.eta)),
    Record(
        "normal",
        GaussianPrior,
        lambda f: GaussianPrior(f["mean"], f["precision"]),
        mean=NUMBER(lambda prior: prior.mean),
        precision=POSITIVE(lambda prior: prior.precision),
    ),
    Record(
        "pc_precision",
        PCPrecision,
        lambda f: PCPrecision(f["upper_sd"], f["alpha"]),
        upper_sd=POSITIVE(lambda prior: prior.upper_sd),
        alpha=NUMBER(lambda prior: prior.alpha),
    ),
    Record(
        "pc_range",
        PCRange,
        lambda f: PCRange(f["lower"], f["alpha"], f["dimension"]),
        lower=POSITIVE(lambda prior: prior.lower),
        alpha=POSITIVE(lambda prior: prior.alpha),
        dimension=whole(1, 2)(lambda prior: prior.dimension),
    ),
    Record("anisotropy", AnisotropyPrior, lambda f: AnisotropyPrior(f["sd"]), sd=POSITIVE(lambda prior: prior.sd)),
    _PC_MIXING,
    Record(
        "pc_mixing_on_graph",
        MixingPrior,
        lambda f: MixingPrior(f["declared"], f["log_derivatives"], f["largest_distance"], f["rate"]),
        "`log_derivatives` are those of the squared distance, at 57 even logits from -14 to 14.",
        declared=_PC_MIXING(lambda prior: prior.declared),
        log_derivatives=VECTOR(lambda prior: prior.log_derivatives),
        largest_distance=POSITIVE(lambda prior: prior.farthest),
        rate=POSITIVE(lambda prior: prior.rate),
    ),
    Record(
        "unsaved_prior",
        lambda value: isinstance(value, Prior),
        lambda f: UnsavedPrior(f["description"]),
        description=TEXT(repr),
    ),
    name="prior",
)
DECLARED = Record(
    "declared_hyperparameter",
    Hyperparameter,
    lambda f: Hyperparameter(f["name"], f["initial"], f["prior"], f["transform"], f["lower"], f["upper"]),
    name=TEXT(lambda declared: declared.name),
    initial=NUMBER(lambda declared: declared.initial),
    prior=(PRIOR | None)(lambda declared: declared.prior),
    transform=TEXT(lambda declared: declared.transform),
    lower=(NUMBER | None)(lambda declared: declared.lower),
    upper=(NUMBER | None)(lambda declared: declared.upper),
)
SETTING = Either(
    NUMBER, Converted(choice("estimate"), lambda _: ESTIMATE, lambda _: "estimate", Estimate), DECLARED, name="setting"
)


def _if(is_valid: Callable[[Any], bool], problem: str, inner: Type) -> Type:
    def build(value: Any) -> Any:
        require(is_valid(value), problem)
        return value

    return Converted(inner, build, itself)


LIMITS = _if(lambda ends: ends[0] <= ends[1], "the limits are out of order", ListOf(EXTENDED, 2, 2))
_SCALE = Either(
    Record(
        "log",
        LogVariance,
        lambda f: LogVariance(f["power"], f["unit"]),
        "The value is `unit` · exp(θ / `power`).",
        power=_if(bool, "the power is zero", NUMBER)(lambda scale: scale.power),
        unit=POSITIVE(lambda scale: scale.unit),
    ),
    Record(
        "logit",
        Interval,
        lambda f: Interval(*f["range"]),
        "θ is the logit of the value's place in its `range`.",
        range=_if(lambda ends: ends[0] < ends[1], "the range is empty", ListOf(NUMBER, 2, 2))(
            lambda scale: (scale.low, scale.high)
        ),
    ),
    Record(
        "linear",
        Unbounded,
        lambda f: Unbounded(f["unit"]),
        "The value is `unit` · θ.",
        unit=POSITIVE(lambda scale: scale.unit),
    ),
    Record(
        "spaced_correlation",
        SpacedCorrelation,
        lambda f: SpacedCorrelation(-1, 1, f["spacing"]),
        "θ is the logit, between -1 and 1, of the value's sign times its size to the power `spacing`.",
        spacing=whole(2)(lambda scale: scale.spacing),
    ),
    Record(
        "decay",
        Decay,
        lambda f: Decay(0, 1, f["gap"]),
        "The value is exp(-exp(-θ) / `gap`).",
        gap=POSITIVE(lambda scale: scale.gap),
    ),
    name="scale",
)
PARAMETER = Record(
    "hyperparameter",
    Parameter,
    lambda f: Parameter(
        f["name"],
        f["scale"],
        f["typical"],
        f["limits"],
        is_free=f["estimated"],
        given_limits=f["declared_limits"],
        prior=f["prior"],
        prior_scale=f["prior_scale"],
        marginal_share=f["variance_share"],
        default_prior=f["default_prior"],
        uniform_over=f["uniform_range"],
        is_linear=f["uniform_in_value"],
    ),
    "Its numbers are values of θ, and it stays at `typical` unless it is `estimated`. Where there is no `prior`, the "
    "last four fields give the one under which it is integrated out. `variance_share` is the typical variance of a "
    "term's values, over exp(θ).",
    name=TEXT(lambda p: p.name),
    scale=_SCALE(lambda p: p.scale),
    estimated=FLAG(lambda p: p.is_free),
    typical=NUMBER(lambda p: p.start),
    limits=LIMITS(lambda p: p.limits),
    declared_limits=ListOf(NUMBER, 0, 2)(lambda p: p.given_limits),
    prior=(PRIOR | None)(lambda p: p.prior),
    prior_scale=(_SCALE | None)(lambda p: p.prior_scale),
    default_prior=(PRIOR | None)(lambda p: p.default_prior),
    variance_share=(POSITIVE | None)(lambda p: p.marginal_share),
    uniform_range=(LIMITS | None)(lambda p: p.uniform_over),
    uniform_in_value=FLAG(lambda p: p.is_linear),
)
PARAMETERS = ListOf(PARAMETER)
