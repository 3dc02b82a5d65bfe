"""The saved form of what each term learned from the rows.

A block is read as a function of its term, which has its name and options. Its constructor checks that the parts fit,
and rebuilds whatever follows from them by a fixed formula, such as the precision of a random walk.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nestla.numerics.arrays import require
from nestla.numerics.design.bounds import Bounds
from nestla.parameters.matrix import CovarianceEntry
from nestla.parameters.mixture import ScaleMixture
from nestla.storage.schema import (
    COUNT,
    EXTENDED,
    FLAG,
    INCREASING,
    INDICES,
    MATRIX,
    NOT_NEGATIVE,
    NUMBER,
    POSITIVE,
    POSITIVES,
    TEXT,
    VECTOR,
    Array,
    Converted,
    Either,
    Field,
    Fields,
    ListOf,
    Record,
    Simple,
    choice,
    section,
    whole,
)
from nestla.storage.terms import MARGIN, MESH, POLYGON
from nestla.storage.values import (
    EXPRESSION,
    LEVELS,
    MIXTURE_PRIORS,
    MONOTONE_SPLINE,
    NAMES,
    PARAMETER,
    PARAMETERS,
    SPARSE,
    TIMES,
    ZONE,
)
from nestla.terms.absorbed import AbsorbedBlock
from nestla.terms.base import Block
from nestla.terms.contrasts import CONTRASTS
from nestla.terms.custom import CustomBlock
from nestla.terms.parametric.coding import Coding, Contrast, Run
from nestla.terms.parametric.fixed import FixedBlock, SlopesBlock
from nestla.terms.parametric.scalars import ScalarBlock
from nestla.terms.precisions.base import Constant
from nestla.terms.products.kronecker import ProductBlock
from nestla.terms.products.rebased import RebasedBlock
from nestla.terms.products.varying import VaryingBlock
from nestla.terms.random.group_block import (
    CentredBlock,
    CorrelatedBlock,
    ExchangeableBlock,
    IndependentBlock,
    UnstructuredBlock,
)
from nestla.terms.random.grouping import Grouping
from nestla.terms.random.related import RelatedBlock
from nestla.terms.shared.copy import CopyBlock
from nestla.terms.shared.tagged import JoinedEffects, MemberBlock
from nestla.terms.smooths.axis import Curve, Surface
from nestla.terms.smooths.baseline import BaselineBlock
from nestla.terms.smooths.bspline import BSpline
from nestla.terms.smooths.deviations import DeviationsBlock
from nestla.terms.smooths.factor_smooth import FactorSmoothBlock
from nestla.terms.smooths.free_baseline import LevelsBlock
from nestla.terms.smooths.link_slopes import LinkBlock
from nestla.terms.smooths.roughness import Roughness
from nestla.terms.smooths.shaped import ShapedBlock
from nestla.terms.smooths.smooth import SmoothBlock
from nestla.terms.smooths.thin_plate import ThinPlate
from nestla.terms.smooths.time_varying import TimeVaryingBlock
from nestla.terms.spatial.areal import IndependentAreasBlock
from nestla.terms.spatial.autoregressions import ProperCARBlock, SARBlock
from nestla.terms.spatial.besag import BesagBlock, BYM2Block, IntrinsicField
from nestla.terms.spatial.coast import Shore
from nestla.terms.spatial.dynamic_panel import PanelBlock
from nestla.terms.spatial.matern import MaternBlock, Meshing
from nestla.terms.spatial.plane import Plane
from nestla.terms.temporal.ar1 import AR1Block
from nestla.terms.temporal.lag_kernels import KernelBlock
from nestla.terms.temporal.midas import LagBlock
from nestla.terms.temporal.random_walks import RW1Block, RW2Block
from nestla.terms.temporal.seasonal import SeasonalBlock
from nestla.terms.temporal.timeline import Timeline
from nestla.terms.variables import Covariate, Factor, Multiplier


def _factor(f: Fields) -> Factor:
    require(f["reference"] < len(f["levels"]), "the reference is no level")
    require(not (f["contrasts"] and f["reference"]), "only treatment contrasts have a reference")
    return Factor(f["name"], f["expression"], f["levels"], f["reference"], f["contrasts"])


FACTOR = Record(
    "factor",
    Factor,
    _factor,
    name=TEXT(lambda factor: factor.name),
    expression=EXPRESSION(lambda factor: factor.expression),
    levels=LEVELS(lambda factor: factor.levels),
    reference=COUNT(lambda factor: factor.reference),
    contrasts=(choice(*CONTRASTS) | None)(lambda factor: factor.contrasts, default=None),
)
COVARIATE = Record(
    "covariate",
    Covariate,
    lambda f: Covariate(f["name"], f["expression"], f["holds_dates"]),
    name=TEXT(lambda covariate: covariate.name),
    expression=EXPRESSION(lambda covariate: covariate.expression),
    holds_dates=FLAG(lambda covariate: covariate.is_date),
)


def _products(coding: Coding) -> list[tuple[int, list[Any], list[Any]]]:
    """Return each run's first column, contrasts and powers, with factors and covariates given by their places."""
    places = {node: index for index, node in enumerate(coding.covariates)}
    return [
        (
            run.first,
            [(coding.factors.index(c.factor), c.full, s) for c, s in zip(run.contrasts, run.strides, strict=True)],
            sorted((places[node], power, *standards[node]) for node, power in run.powers),
        )
        for run, standards in coding.standards.items()
    ]


def _coding(f: Fields) -> Coding:
    standards = {}
    for product in f["products"]:
        powers = {f["covariates"][power["covariate"]].expression: power for power in product["powers"]}
        run = Run(
            tuple(Contrast(f["factors"][own["factor"]], own["every_level"]) for own in product["contrasts"]),
            frozenset((node, power["power"]) for node, power in powers.items()),
            product["first_column"],
            tuple(own["stride"] for own in product["contrasts"]),
        )
        standards[run] = {node: (power["origin"], power["unit"]) for node, power in powers.items()}
    names, terms = list(f["column_names"]), list(f["column_terms"])
    return Coding(names, terms, list(f["factors"]), f["covariates"], standards, f["rotation"])


_CONTRAST = section(
    "contrast",
    "Each of its levels is `stride` columns after the last. The reference has none, unless `every_level` has.",
    factor=COUNT(lambda own: own[0]),
    every_level=FLAG(lambda own: own[1]),
    stride=whole(1)(lambda own: own[2]),
)
_POWER = section(
    "power",
    "((covariate - `origin`) / `unit`) to the `power`.",
    covariate=COUNT(lambda own: own[0]),
    power=whole(1, 100)(lambda own: own[1]),
    origin=NUMBER(lambda own: own[2]),
    unit=POSITIVE(lambda own: own[3]),
)
_PRODUCT = section(
    "product",
    "A column for each cell of some factors, times a product of powers.",
    first_column=COUNT(lambda own: own[0]),
    contrasts=ListOf(_CONTRAST)(lambda own: own[1]),
    powers=ListOf(_POWER)(lambda own: own[2]),
)
_CODING = Record(
    "design_columns",
    Coding,
    _coding,
    "A `rotation` multiplies the columns that involve no factor.",
    column_names=NAMES(lambda coding: coding.names),
    column_terms=NAMES(lambda coding: coding.terms),
    factors=ListOf(FACTOR)(lambda coding: coding.factors),
    covariates=ListOf(COVARIATE)(lambda coding: coding.covariates.values()),
    products=ListOf(_PRODUCT, 1)(_products),
    rotation=(MATRIX | None)(lambda coding: coding.rotation, default=None),
)
_COEFFICIENT_PRIOR = Record(
    "constant_precision",
    Constant,
    lambda f: Constant(f["lower_triangle"], f["log_determinant"]),
    lower_triangle=SPARSE(lambda precision: precision.lower_triangle),
    log_determinant=NUMBER(lambda precision: precision.log_det),
)
_SCALE_MIXTURE = Record(
    "scale_mixture",
    ScaleMixture,
    lambda f: ScaleMixture(f["prior"], f["coefficients"], f["rows"], f["variances"], f["log_gain"]),
    "`rows` give the coefficients in the prior's units. The term's precision holds normal priors of them with these "
    "`variances`, and its log determinant holds twice the `log_gain`.",
    prior=Either(*MIXTURE_PRIORS)(lambda mixture: mixture.prior),
    coefficients=NAMES(lambda mixture: mixture.names),
    rows=SPARSE(lambda mixture: mixture.rows),
    variances=POSITIVES(lambda mixture: mixture.variances),
    log_gain=NUMBER(lambda mixture: mixture.log_gain),
)
_SLOPE_LIMITS = Record(
    "slope_limits",
    Bounds,
    lambda f: Bounds.uniform(f["columns"], f["origins"], f["scales"], f["two_sided"]),
    "A slope is its origin plus its scale times the exp of its coefficient, or the expit if it is `two_sided`.",
    columns=INDICES(lambda bounds: bounds.places),
    origins=VECTOR(lambda bounds: bounds.base),
    scales=VECTOR(lambda bounds: bounds.scale),
    two_sided=Array("vector of booleans", "b", 1)(lambda bounds: bounds.is_interval),
)
_GROUPING = Record(
    "grouping",
    Grouping,
    lambda f: Grouping(f["factors"], f["cells"]),
    "`cells` number the combinations of several factors that occur, with the last varying fastest.",
    factors=ListOf(FACTOR, 1)(lambda grouping: grouping.factors),
    cells=(INDICES | None)(lambda grouping: None if grouping.cells is None else grouping.cells.to_numpy()),
)
_AXIS = Either(
    Record(
        "b_spline",
        Curve,
        lambda f: Curve(
            f["margin"], f["covariate"], BSpline(f["breaks"], f["degree"], f["cyclic"]), f["k"], f["distinct_values"]
        ),
        "The raw columns of any spline in one covariate.",
        margin=MARGIN(lambda axis: axis.margin),
        covariate=COVARIATE(lambda axis: axis.covariate),
        breaks=INCREASING(lambda axis: axis.spline.breaks),
        degree=whole(1, 7)(lambda axis: axis.spline.degree),
        cyclic=FLAG(lambda axis: axis.spline.is_cyclic),
        k=whole(1)(lambda axis: axis.k),
        distinct_values=whole(2)(lambda axis: axis.supported),
    ),
    Record(
        "thin_plate",
        Surface,
        lambda f: Surface(
            f["margin"],
            f["covariates"],
            ThinPlate(f["order"], f["centre"], f["radius"], f["knots"], f["weights"], f["penalties"]),
            f["distinct_values"],
        ),
        "`knots` are less the `centre` and over the `radius`. `weights` has a row for each knot, and then for each "
        "monomial.",
        margin=MARGIN(lambda axis: axis.margin),
        covariates=ListOf(COVARIATE, 2, 4)(lambda axis: axis.covariates),
        order=whole(1, 4)(lambda axis: axis.plate.order),
        centre=VECTOR(lambda axis: axis.plate.center),
        radius=POSITIVE(lambda axis: axis.plate.radius),
        knots=MATRIX(lambda axis: axis.plate.scaled_knots),
        weights=MATRIX(lambda axis: axis.plate.weights),
        penalties=VECTOR(lambda axis: axis.plate.penalties),
        distinct_values=whole(2)(lambda axis: axis.supported),
    ),
    name="axis",
)
_MULTIPLIER = Record(
    "multiplier",
    Multiplier,
    lambda f: Multiplier(f["covariate"], f["unit"]),
    "A numeric `by`.",
    covariate=COVARIATE(lambda by: by.covariate),
    unit=POSITIVE(lambda by: by.typical),
)
_ROUGHNESS = Record(
    "log_slope_prior",
    Roughness,
    lambda f: Roughness(f["rotation"], f["fixed_precision"], f["penalties"], f["smoothing_parameters"]),
    "A curve's log slopes are `rotation` times its coefficients.",
    rotation=MATRIX(lambda prior: prior.rotation),
    fixed_precision=MATRIX(lambda prior: prior.fixed),
    penalties=Array("stack of matrices", "f", 3)(lambda prior: prior.parts),
    smoothing_parameters=PARAMETERS(lambda prior: prior.parameters),
)
_MICROSECONDS = Converted(
    Simple("integer", int, lambda plain: type(plain) is int and abs(plain) < 2**53),
    lambda count: np.timedelta64(count, "us"),
    lambda shift: int(shift.astype(np.int64)),
)
TIMELINE = Record(
    "time_index",
    Timeline,
    lambda f: (
        lambda term: Timeline(
            term.name,
            f["expression"],
            f["levels"],
            f["read_as"],
            slice(*f["observed_span"]),
            f["time_zone"],
            f["origin"],
            f["month_shift"],
            f["step"],
            f["positions"],
            f["window"],
        )
    ),
    "`positions` are the levels' steps from the `origin`. A `step` is in days for dates, or in months if there is a "
    "`month_shift`: the microseconds that move every date to the start of a month. A time that lies within any "
    "`window` of a whole step, in steps, stands for that step.",
    expression=EXPRESSION(lambda times: times.expression),
    levels=LEVELS(lambda times: times.levels),
    read_as=choice("time", "rank")(lambda times: times.reading),
    observed_span=ListOf(COUNT, 2, 2)(lambda times: (times.span.start, times.span.stop)),
    time_zone=(ZONE | None)(lambda times: times.zone),
    origin=TIMES(lambda times: times.origin),
    month_shift=(_MICROSECONDS | None)(lambda times: times.month_shift),
    step=POSITIVE(lambda times: times.step),
    positions=INCREASING(lambda times: times.positions),
    window=(ListOf(NUMBER, 2, 2) | None)(lambda times: times.window, default=None),
)

_VARIANCE = PARAMETER(lambda block: block.parameters[0])
_SECOND = PARAMETER(lambda block: block.parameters[1])
_ALL_PARAMETERS = PARAMETERS(lambda block: block.parameters)
_BY_FACTOR = (FACTOR | None)(lambda block: block.factor)
_BY_COVARIATE = (_MULTIPLIER | None)(lambda block: block.multiplier)
_PENALTIES = Array("matrix ≥ 0", "f", 2, lambda v: np.isfinite(v) & (v >= 0))(lambda block: block.penalties)
_SLOPE_PRIOR = _ROUGHNESS(lambda block: block.roughness)
_GROUPS = _GROUPING(lambda block: block.groups)
_JOINED_EFFECTS = Record(
    "joined_effects",
    JoinedEffects,
    lambda f: JoinedEffects(f["names"], f["owners"], f["reported"]),
    "The effects of all the terms with one tag, each with the prefix of its submodel. `reported` takes a group's "
    "coefficients to the values that users see.",
    names=NAMES(lambda effects: effects.names),
    owners=NAMES(lambda effects: effects.owners),
    reported=MATRIX(lambda effects: effects.matrix),
)
_EFFECTS = {
    "groups": _GROUPS,
    "effects": (_CODING | _JOINED_EFFECTS)(lambda block: block.coding),
    "prefix": TEXT(lambda block: block.prefix),
    "hyperparameters": _ALL_PARAMETERS,
}
_MARGINS = ListOf(NOT_NEGATIVE, 2, 2)(lambda block: block.precision.margins)
_SERIES = {"index": TIMELINE(lambda block: block.times), "variance": _VARIANCE}
_AREAS = {"index": EXPRESSION(lambda block: block.expression), "variance": _VARIANCE}
_INTRINSIC = _AREAS | {
    "scaling": POSITIVES(lambda block: block.scaling),
    "log_determinant": NUMBER(lambda block: block.log_det),
}


_SHORE = Record(
    "shore",
    Shore,
    lambda f: Shore(f["pieces"]),
    "A boundary cuts the last cells of the mesh, and these are their pieces within it.",
    pieces=ListOf(POLYGON)(lambda shore: shore.pieces),
)


def _block(kind: str, of: type, build: Callable[[Any, Fields], Block], about: str = "", /, **fields: Field) -> Record:
    return Record(kind, of, lambda f: lambda term: build(term, f), about, **fields)


def _effects(kind: Any, term: Any, f: Fields, **own: Any) -> Any:
    return kind(term.name, f["groups"], f["effects"], f["hyperparameters"], f["prefix"], **own)


def _unstructured(term: Any, f: Fields) -> Any:
    entry = CovarianceEntry(f["effects"].size, f["variance_floor"])
    entries = [replace(parameter, matrix=entry) for parameter in f["hyperparameters"]]
    return _effects(UnstructuredBlock, term, f | {"hyperparameters": entries}, margins=f["variance_margins"])


def _field(term: Any, f: Fields) -> IntrinsicField:
    return IntrinsicField(term.name, term.graph, f["scaling"], f["log_determinant"])


_FIXED = _block(
    "fixed_effects",
    FixedBlock,
    lambda term, f: FixedBlock(
        term, f["columns"], f["prior_mean"], f["vague"], f["prior_precision"], f["limits"], f["scale_mixtures"]
    ),
    "The coefficients listed in `vague` have the vague prior, and the others the `prior_precision`.",
    columns=_CODING(lambda block: block.coding),
    prior_mean=VECTOR(lambda block: block.center),
    vague=INDICES(lambda block: block.flat),
    prior_precision=(_COEFFICIENT_PRIOR | None)(lambda block: block.precision if block.precision.rows.size else None),
    limits=(_SLOPE_LIMITS | None)(lambda block: block.bounds),
    scale_mixtures=ListOf(_SCALE_MIXTURE)(lambda block: block.mixtures, default=()),
)


def _member(term: Any, f: Fields) -> MemberBlock:
    whole = f["whole"](term)
    whole.name = f["whole_name"]
    return MemberBlock(term, whole, f["effects"], f["first"], f["unit"])


BLOCK = Either(name="learned term")
BLOCK.add(
    _FIXED,
    _block(
        "related_effects",
        RelatedBlock,
        lambda term, f: RelatedBlock(term.name, term.inverse, f["index"], f["variance"]),
        **_AREAS,
    ),
    _block(
        "fixed_slopes",
        SlopesBlock,
        lambda term, f: SlopesBlock(f["with_intercept"](term), f["centred"]),
        "The intercept is held at zero.",
        with_intercept=_FIXED(lambda block: block.whole),
        centred=FLAG(lambda block: block.is_centred),
    ),
    _block(
        "single_coefficient",
        ScalarBlock,
        lambda term, f: ScalarBlock(term, f["prior_mean"]),
        prior_mean=NUMBER(lambda block: block.center),
    ),
    _block(
        "independent_effects",
        IndependentBlock,
        lambda term, f: _effects(IndependentBlock, term, f),
        "A log variance for each effect. The effects of a group are neighbours.",
        **_EFFECTS,
    ),
    _block(
        "correlated_effects",
        CorrelatedBlock,
        lambda term, f: _effects(CorrelatedBlock, term, f, margins=f["variance_margins"]),
        "Log variances, and then partial correlations. Each variance is raised by the two `variance_margins` times "
        "itself and times their total.",
        **_EFFECTS,
        variance_margins=_MARGINS,
    ),
    _block(
        "centred_correlated_effects",
        CentredBlock,
        lambda term, f: _effects(CentredBlock, term, f, margins=f["variance_margins"]),
        "As `correlated_effects`, but θ describes centred covariates, and its quantiles the user's own.",
        **_EFFECTS,
        variance_margins=_MARGINS,
    ),
    _block(
        "unstructured_effects",
        UnstructuredBlock,
        _unstructured,
        "θ holds the variances themselves, and then the covariances.",
        **_EFFECTS,
        variance_margins=_MARGINS,
        variance_floor=POSITIVE(lambda block: block.parameters[0].matrix.smallest),
    ),
    _block(
        "exchangeable_levels",
        ExchangeableBlock,
        lambda term, f: ExchangeableBlock(term.name, f["groups"], f["variance"]),
        groups=_GROUPS,
        variance=_VARIANCE,
    ),
    _block(
        "penalised_spline",
        SmoothBlock,
        lambda term, f: SmoothBlock(
            term,
            f["axes"],
            f["by_factor"],
            f["by_covariate"],
            f["bases"],
            f["penalties"],
            f["smoothing_parameters"],
            f["first_level"],
            f["sparse"],
        ),
        "Each curve's basis takes its coefficients to the raw columns of the axes' product. A row of `penalties` is "
        "the diagonal of one. Coefficients that none covers have the vague prior. Levels before `first_level` have no "
        "curve. `sparse` says only how the engines lay the curves out.",
        sparse=FLAG(lambda block: block.is_sparse, default=False),
        first_level=COUNT(lambda block: block.first_level, default=0),
        axes=ListOf(_AXIS, 1, 4)(lambda block: block.axes),
        by_factor=_BY_FACTOR,
        by_covariate=_BY_COVARIATE,
        bases=ListOf(MATRIX, 1)(lambda block: block.functions),
        penalties=_PENALTIES,
        smoothing_parameters=_ALL_PARAMETERS,
    ),
    _block(
        "random_curves",
        FactorSmoothBlock,
        lambda term, f: FactorSmoothBlock(
            term.name, f["axis"], f["groups"], f["by_covariate"], f["basis"], f["penalties"], f["smoothing_parameters"]
        ),
        axis=_AXIS(lambda block: block.axis),
        groups=_GROUPS,
        by_covariate=_BY_COVARIATE,
        basis=MATRIX(lambda block: block.vectors),
        penalties=_PENALTIES,
        smoothing_parameters=_ALL_PARAMETERS,
    ),
    _block(
        "deviation_curves",
        DeviationsBlock,
        lambda term, f: DeviationsBlock(
            term.name, f["axis"], f["factor"], f["basis"], f["penalties"], f["smoothing_parameters"]
        ),
        "A curve for each of the factor's Helmert contrasts, scaled to unit length.",
        axis=_AXIS(lambda block: block.axis),
        factor=FACTOR(lambda block: block.factor),
        basis=MATRIX(lambda block: block.vectors),
        penalties=_PENALTIES,
        smoothing_parameters=_ALL_PARAMETERS,
    ),
    _block(
        "absorbed_levels",
        AbsorbedBlock,
        lambda term, f: AbsorbedBlock(term.name, f["groups"]),
        "Every group but the first has a coefficient.",
        groups=_GROUPS,
    ),
    _block(
        "shaped_spline",
        ShapedBlock,
        lambda term, f: ShapedBlock(
            term, f["covariate"], f["spline"], f["by_factor"], f["prior"], f["typical_slope"], f["column_means"]
        ),
        covariate=COVARIATE(lambda block: block.covariate),
        spline=MONOTONE_SPLINE(lambda block: block.spline),
        by_factor=_BY_FACTOR,
        prior=_SLOPE_PRIOR,
        typical_slope=POSITIVE(lambda block: block.slope),
        column_means=MATRIX(lambda block: block.means),
    ),
    _block(
        "baseline_spline",
        BaselineBlock,
        lambda term, f: BaselineBlock(term, f["by_factor"], f["prior"]),
        by_factor=_BY_FACTOR,
        prior=_SLOPE_PRIOR,
    ),
    _block(
        "baseline_levels",
        LevelsBlock,
        lambda term, f: LevelsBlock(f["by_factor"], f["periods"]),
        by_factor=_BY_FACTOR,
        periods=COUNT(lambda block: block.periods),
    ),
    _block(
        "time_varying_spline",
        TimeVaryingBlock,
        lambda term, f: TimeVaryingBlock(term, f["variable"], f["origin"], f["unit"], f["hyperparameters"]),
        "A number is counted from its `origin`, in its `unit`.",
        variable=(FACTOR | COVARIATE)(lambda block: block.variable),
        origin=NUMBER(lambda block: block.origin),
        unit=POSITIVE(lambda block: block.unit),
        hyperparameters=PARAMETERS(lambda block: block.parameters),
    ),
    _block("link_spline", LinkBlock, lambda term, f: LinkBlock(term, f["prior"]), prior=_SLOPE_PRIOR),
    _block("first_order_walk", RW1Block, lambda term, f: RW1Block(f["index"](term), f["variance"]), **_SERIES),
    _block(
        "second_order_walk",
        RW2Block,
        lambda term, f: RW2Block(f["index"](term), f["variance"], f["free_slope"]),
        **_SERIES,
        free_slope=FLAG(lambda block: block.has_slope),
    ),
    _block(
        "autoregressive_series",
        AR1Block,
        lambda term, f: AR1Block(f["index"](term), f["variance"], f["correlation"]),
        **_SERIES,
        correlation=_SECOND,
    ),
    _block(
        "seasonal_series",
        SeasonalBlock,
        lambda term, f: SeasonalBlock(f["index"](term), f["variance"], term.period, f["pattern_precision"]),
        **_SERIES,
        pattern_precision=POSITIVE(lambda block: block.ridge),
    ),
    _block(
        "distributed_lags",
        LagBlock,
        lambda term, f: LagBlock(term, f["lags"], f["profiles"], f["penalties"], f["free_precision"], f["variance"]),
        "`profiles` takes the coefficients to the lags' own. The last have the `free_precision` and no penalty.",
        lags=ListOf(EXPRESSION)(lambda block: block.expressions),
        profiles=MATRIX(lambda block: block.profiles),
        penalties=POSITIVES(lambda block: block.penalties),
        free_precision=POSITIVE(lambda block: block.ridge),
        variance=_VARIANCE,
    ),
    _block(
        "lags_on_a_kernel",
        KernelBlock,
        lambda term, f: KernelBlock(term, f["lags"], f["spread"], f["unit"], f["shapes"]),
        "Each lag is divided by the `spread`, and has a coefficient. `unit` is that of the predictor.",
        lags=ListOf(EXPRESSION)(lambda block: block.expressions),
        spread=POSITIVE(lambda block: block.spread),
        unit=POSITIVE(lambda block: block.unit),
        shapes=_ALL_PARAMETERS,
    ),
    _block(
        "panel_autoregression",
        PanelBlock,
        lambda term, f: PanelBlock(term, f["unit_and_time"], f["hyperparameters"]),
        unit_and_time=ListOf(EXPRESSION)(lambda block: block.expressions),
        hyperparameters=_ALL_PARAMETERS,
    ),
    _block(
        "independent_areas",
        IndependentAreasBlock,
        lambda term, f: IndependentAreasBlock(term.name, term.graph, f["index"], f["variance"]),
        **_AREAS,
    ),
    _block(
        "intrinsic_field",
        BesagBlock,
        lambda term, f: BesagBlock(term.name, f["index"], _field(term, f), f["variance"]),
        "`scaling` multiplies each node's row of the graph's structure, and `log_determinant` is that of the result.",
        **_INTRINSIC,
    ),
    _block(
        "noise_and_intrinsic_field",
        BYM2Block,
        lambda term, f: BYM2Block(term.name, f["index"], _field(term, f), f["variance"], f["mixing"]),
        **_INTRINSIC,
        mixing=_SECOND,
    ),
    _block(
        "conditional_autoregression",
        ProperCARBlock,
        lambda term, f: ProperCARBlock(term.name, term.graph, f["index"], f["variance"], f["correlation"]),
        **_AREAS,
        correlation=_SECOND,
    ),
    _block(
        "simultaneous_autoregression",
        SARBlock,
        lambda term, f: SARBlock(term.name, term.graph, f["index"], f["variance"], f["correlation"]),
        **_AREAS,
        correlation=_SECOND,
    ),
    _block(
        "matern_field",
        MaternBlock,
        lambda term, f: MaternBlock(
            term,
            Plane(f["coordinates"], f["projection"], term.sphere),
            Meshing(f["mesh"], f["shore"], f["longest_edge"], f["at_finest_default"], f["margin_edge"]),
            [f["variance"], f["range"], *f["direction"]],
        ),
        "The rows of `projection` point east, north and up at the centre of a map. A mesh that the user gave has no "
        "`longest_edge`. With a `direction`, `range` is the geometric mean of two. Its working values are the log of "
        "their ratio, times the cosine and the sine of twice the angle. A cell that is longer than both the range and "
        "`margin_edge` counts as outside the mesh.",
        coordinates=ListOf(COVARIATE, 1, 2)(lambda block: block.plane.axes),
        projection=(MATRIX | None)(lambda block: block.plane.frame),
        mesh=MESH(lambda block: block.mesh),
        shore=(_SHORE | None)(lambda block: block.meshing.shore, default=None),
        longest_edge=(POSITIVE | None)(lambda block: block.meshing.edge),
        at_finest_default=FLAG(lambda block: block.meshing.is_capped),
        variance=_VARIANCE,
        range=_SECOND,
        margin_edge=EXTENDED(lambda block: block.meshing.margin_edge, default=float("inf")),
        direction=PARAMETERS(lambda block: block.parameters[2:], default=()),
    ),
    _block(
        "custom_effect",
        CustomBlock,
        lambda term, f: CustomBlock(
            term,
            f["null_space"],
            f["pinned"],
            f["log_determinant"],
            f["free_directions"],
            f["row_width"],
            f["variance"],
        ),
        "The structure is definite without the `pinned` rows and columns. `free_directions` span its null space, and "
        "have the vague prior.",
        null_space=MATRIX(lambda block: block.null_basis),
        pinned=INDICES(lambda block: block.pins),
        log_determinant=NUMBER(lambda block: block.precision.log_det),
        free_directions=MATRIX(lambda block: block.free),
        row_width=whole(1)(lambda block: block.width),
        variance=_VARIANCE,
    ),
    _block(
        "kronecker_product",
        ProductBlock,
        lambda term, f: ProductBlock(f["outer"](term), f["inner"](term), f["separator"]),
        "A copy of `inner` for each coefficient of `outer`, whose variance stays at its typical value.",
        outer=BLOCK(lambda block: block.outer),
        inner=BLOCK(lambda block: block.inner),
        separator=TEXT(lambda block: block.separator),
    ),
    _block(
        "varying_coefficient",
        VaryingBlock,
        lambda term, f: VaryingBlock(f["effect"](term), Multiplier(f["covariate"], f["typical"])),
        "The `effect` multiplies the `covariate` over its `typical` size.",
        effect=BLOCK(lambda block: block.original),
        covariate=COVARIATE(lambda block: block.multiplier.covariate),
        typical=POSITIVE(lambda block: block.multiplier.typical),
    ),
    _block(
        "change_of_basis",
        RebasedBlock,
        lambda term, f: RebasedBlock(f["original"](term), f["basis"].toarray()),
        "The columns of `basis` span all that meets the constraints of the `original`.",
        original=BLOCK(lambda block: block.original),
        basis=SPARSE(lambda block: block.local_basis),
    ),
)
BLOCK.add(
    _block(
        "copied_term",
        CopyBlock,
        lambda term, f: CopyBlock(term, f["original"](term.term), f["multiplier"]),
        original=BLOCK(lambda block: block.original),
        multiplier=PARAMETER(lambda block: block.multiplier),
    ),
    _block(
        "tagged_effects",
        MemberBlock,
        _member,
        "Its `effects` are those of the `whole` from number `first` on, times `unit`.",
        whole=BLOCK(lambda block: block.whole),
        whole_name=TEXT(lambda block: block.whole.name),
        effects=_CODING(lambda block: block.coding),
        first=COUNT(lambda block: block.first),
        unit=POSITIVE(lambda block: block.unit),
    ),
)
