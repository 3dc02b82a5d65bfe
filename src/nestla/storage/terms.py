"""The saved form of each term, as it was specified. What a term learned from the rows is in `blocks`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from nestla.data.polygons import from_hex
from nestla.errors import FormulaError
from nestla.numerics.arrays import require
from nestla.storage.format_1_formulas import released_products
from nestla.storage.schema import (
    COUNT,
    EXTENDED,
    FLAG,
    MATRIX,
    NUMBER,
    POSITIVE,
    TEXT,
    Array,
    Converted,
    Either,
    Fields,
    ListOf,
    Named,
    Record,
    choice,
    whole,
)
from nestla.storage.values import CODE, COLUMN, EXPRESSION, LEVELS, MONOTONE_SPLINE, NAMES, SETTING, SPARSE, SYNTAX
from nestla.terms import AR1, BYM2, IID, MIDAS, RW1, RW2, SAR, Besag, Fixed, Matern, ProperCAR, Seasonal, SpaceTime
from nestla.terms.absorbed import Absorbed
from nestla.terms.custom import CustomTerm
from nestla.terms.parametric.fixed import Slopes
from nestla.terms.parametric.scalars import Scalar
from nestla.terms.random.known_matrix import LabelledPrecision
from nestla.terms.random.random_effects import RandomEffects
from nestla.terms.random.related import Related
from nestla.terms.shared.copy import Copy
from nestla.terms.smooths.baseline import Baseline
from nestla.terms.smooths.deviations import Deviations
from nestla.terms.smooths.factor_smooth import FactorSmooth
from nestla.terms.smooths.free_baseline import FreeBaseline
from nestla.terms.smooths.link_slopes import LinkSlopes
from nestla.terms.smooths.margin import Margin
from nestla.terms.smooths.roughness import Wiggle
from nestla.terms.smooths.shaped import ShapedSmooth
from nestla.terms.smooths.smooth import Smooth
from nestla.terms.smooths.time_varying import TimeVaryingEffect
from nestla.terms.spatial.dynamic_panel import DynamicSpatialPanel
from nestla.terms.spatial.graph import Graph
from nestla.terms.spatial.mesh import Mesh
from nestla.terms.spatial.resolution import DefaultMesh
from nestla.terms.spatial.spde import Ellipse
from nestla.terms.temporal.lag_kernels import KERNELS, MIDASParametric


def _graph(f: Fields) -> Graph:
    nodes, weights = f["nodes"], f["weights"]
    require(weights.shape == (len(nodes),) * 2, "a graph needs a row and a column of weights for each node")
    require(
        (weights.data > 0).all() and not weights.diagonal().any(), "a graph's links need positive weights and two ends"
    )
    require(nodes.inferred_type == "string", "the nodes of a graph must be text")
    return Graph(nodes, weights, f["from_edge_table"])


_GRAPH = Record(
    "graph",
    Graph,
    _graph,
    "A row of `weights` lists the nodes that influence its own.",
    nodes=LEVELS(lambda graph: graph.nodes),
    weights=SPARSE(lambda graph: graph.weights),
    from_edge_table=FLAG(lambda graph: graph.is_edge_table),
)
MESH = Record(
    "mesh",
    Mesh,
    lambda f: Mesh.given(f["vertices"], f["cells"], f["vertices"].shape[1]),
    vertices=MATRIX(lambda mesh: mesh.vertices),
    cells=Array("matrix of indices", "i", 2)(lambda mesh: mesh.cells),
)
POLYGON = Converted(TEXT, from_hex, lambda polygon: polygon.wkb_hex, name="polygon as hexadecimal WKB")
_REFINED_MESH = Record(
    "refined_default_mesh",
    DefaultMesh,
    lambda f: DefaultMesh(f["boxes"], f["ellipse"] and Ellipse(*f["ellipse"])),
    "`ellipse` is the mean range and the two components of the direction that an earlier fit gave.",
    boxes=POSITIVE(lambda mesh: mesh.vertices),
    ellipse=(ListOf(NUMBER, 3, 3) | None)(lambda mesh: mesh.ellipse, default=None),
)
MARGIN = Record(
    "margin",
    Margin,
    lambda f: Margin(
        f["covariates"],
        f["basis"],
        f["k"],
        f["k_was_given"],
        f["degree"],
        f["penalty_order"],
        f["period"],
        f["penalties"],
    ),
    covariates=ListOf(SYNTAX, 1, 4)(lambda margin: margin.nodes),
    basis=choice("ps", "cc", "cr", "tp", "ad")(lambda margin: margin.basis),
    k=whole(1)(lambda margin: margin.k),
    k_was_given=FLAG(lambda margin: margin.k_is_given),
    degree=whole(1, 7)(lambda margin: margin.degree),
    penalty_order=whole(1, 4)(lambda margin: margin.order),
    period=(POSITIVE | None)(lambda margin: margin.period),
    penalties=whole(1)(lambda margin: margin.penalty_count, default=1),
)
_WIGGLE = Record(
    "monotone_spline_options",
    Wiggle,
    lambda f: Wiggle(f["internal_knots"], f["difference_orders"], f["double_penalty"]),
    internal_knots=(COUNT | None)(lambda wiggle: wiggle.internal_knots),
    difference_orders=ListOf(whole(0, 2))(lambda wiggle: wiggle.orders),
    double_penalty=FLAG(lambda wiggle: wiggle.double_penalty),
)

_PRODUCTS = ListOf(ListOf(SYNTAX))
_NAME = TEXT(lambda term: term.name)
_PREFIX = TEXT(lambda term: term.prefix)
_BY = (SYNTAX | None)(lambda term: term.by)
_PRECISION = SETTING(lambda term: term.precision)
_RHO = SETTING(lambda term: term.rho)
_RIDGE = (POSITIVE | None)(lambda term: term.ridge)
_SCALED = FLAG(lambda term: term.scale)
_OPTIONS = _WIGGLE(lambda term: term.wiggle)
_FIXED = {
    "formula": (TEXT | None)(lambda term: term.formula if isinstance(term.formula, str) else None),
    "products": _PRODUCTS(lambda term: term.products, default=None),
    "prior_precision": (POSITIVE | None)(lambda term: term.prior_precision),
    "prefix": _PREFIX,
}
_MULTIPLIER = (COLUMN | None)(lambda term: term.by, default=None)
_COPIES = {
    "by": _MULTIPLIER,
    "group": (COLUMN | None)(lambda term: term.group),
    "over": TEXT(lambda term: term.over),
    "group_rho": (SETTING | None)(lambda term: term.group_rho),
}
_INDEXED = {"name": _NAME, "index": COLUMN(lambda term: term.index), "precision": _PRECISION}
_SERIES = _INDEXED | _COPIES
_AREAL = _SERIES | {"graph": _GRAPH(lambda term: term.graph)}


def _products(f: Fields) -> Any:
    """Return the products of fixed effects, or the formula's text from format 1 if it still means what it did."""
    if f["products"] is not None:
        return f["products"]
    products = released_products(f["formula"])
    with suppress(FormulaError):
        if Fixed(f["formula"]).products == products:
            return f["formula"]
    return products


def _copies(f: Fields) -> Fields:
    return {name: f[name] for name in _COPIES}


def _series(kind: Any, f: Fields, **own: Any) -> Any:
    return kind(f["name"], f["index"], precision=f["precision"], **own, **_copies(f))


# A term that holds the slopes of a family's spline is read as a function of that family and of the response.
TERM = Either(
    Record(
        "fixed",
        Fixed,
        lambda f: Fixed(_products(f), f["prior_precision"], prefix=f["prefix"]),
        "Any `formula` is read only if `products` are absent. `prefix` marks the names of a further predictor.",
        **_FIXED,
    ),
    Record(
        "fixed_without_intercept",
        Slopes,
        lambda f: Slopes(_products(f), f["prior_precision"], prefix=f["prefix"], keeps_origins=f["centring_distance"]),
        "The covariates are centred if one is more standard deviations from zero than `centring_distance`.",
        **_FIXED,
        centring_distance=EXTENDED(lambda term: term.keeps_origins),
    ),
    Record(
        "family_coefficient",
        Scalar,
        lambda f: Scalar(f["name"], f["prior_sd"], f["unit"]),
        "One coefficient that is a whole predictor, such as a cutpoint.",
        name=_NAME,
        prior_sd=POSITIVE(lambda term: term.prior_sd),
        unit=POSITIVE(lambda term: term.unit),
    ),
    Record(
        "random_effects",
        RandomEffects,
        lambda f: RandomEffects(f["effects"], f["group"], f["correlated"], f["prefix"], f["tag"]),
        effects=_PRODUCTS(lambda term: term.effects),
        group=ListOf(SYNTAX, 1)(lambda term: term.group),
        correlated=FLAG(lambda term: term.correlated),
        tag=TEXT(lambda term: term.tag, default=""),
        prefix=_PREFIX,
    ),
    Record("iid", IID, lambda f: IID(f["name"], f["index"], f["precision"]), **_INDEXED),
    Record(
        "smooth",
        Smooth,
        lambda f: Smooth(f["name"], f["margins"], f["by"], f["double_penalty"], f["interaction_only"], f["penalised"]),
        name=_NAME,
        margins=ListOf(MARGIN, 1, 4)(lambda term: term.margins),
        by=_BY,
        double_penalty=FLAG(lambda term: term.double_penalty),
        interaction_only=FLAG(lambda term: term.is_interaction),
        penalised=FLAG(lambda term: term.is_penalised, default=True),
    ),
    Record(
        "deviation_smooth",
        Deviations,
        lambda f: Deviations(f["name"], f["margin"], f["factor"], f["double_penalty"]),
        name=_NAME,
        margin=MARGIN(lambda term: term.margin),
        factor=SYNTAX(lambda term: term.factor),
        double_penalty=FLAG(lambda term: term.double_penalty),
    ),
    Record(
        "absorbed",
        Absorbed,
        lambda f: Absorbed(f["group"], f["prefix"]),
        group=ListOf(SYNTAX, 1)(lambda term: term.group),
        prefix=_PREFIX,
    ),
    Record(
        "factor_smooth",
        FactorSmooth,
        lambda f: FactorSmooth(f["name"], f["margin"], f["group"], f["by"]),
        name=_NAME,
        margin=MARGIN(lambda term: term.margin),
        group=SYNTAX(lambda term: term.group),
        by=_BY,
    ),
    Record(
        "shaped_smooth",
        ShapedSmooth,
        lambda f: ShapedSmooth(f["name"], f["covariate"], f["shape"], f["k"], f["by"]),
        name=_NAME,
        covariate=SYNTAX(lambda term: term.covariate),
        shape=choice("monotone_increasing", "monotone_decreasing", "convex", "concave")(lambda term: term.shape),
        k=whole(2)(lambda term: term.k),
        by=_BY,
    ),
    Record(
        "baseline",
        Baseline,
        lambda f: (
            lambda family, response: Baseline(
                replace(family, typical=family.spline.anchor), response, f["typical_slope"], f["options"], f["by"]
            )
        ),
        "The slopes of the family's spline, whose prior is centred on `typical_slope`.",
        typical_slope=POSITIVE(lambda term: term.slope),
        options=_OPTIONS,
        by=_BY,
    ),
    Record(
        "free_baseline",
        FreeBaseline,
        lambda f: FreeBaseline(f["strata"], f["levels"]),
        "That of a Cox model. With `levels` it has coefficients for its mean level in some periods.",
        strata=(EXPRESSION | None)(lambda term: term.strata),
        levels=FLAG(lambda term: term.has_levels),
    ),
    Record(
        "time_varying",
        TimeVaryingEffect,
        lambda f: lambda family, response: TimeVaryingEffect(f["variable"], f["spline"], family, response),
        variable=SYNTAX(lambda term: term.variable),
        spline=MONOTONE_SPLINE(lambda term: term.spline),
    ),
    Record(
        "link_slopes",
        LinkSlopes,
        lambda f: lambda family, _: LinkSlopes(family.spline.size, family.pinned, f["options"]),
        options=_OPTIONS,
    ),
    Record("rw1", RW1, lambda f: _series(RW1, f), **_SERIES),
    Record("rw2", RW2, lambda f: _series(RW2, f), **_SERIES),
    Record("ar1", AR1, lambda f: _series(AR1, f, rho=f["rho"]), **_SERIES, rho=_RHO),
    Record(
        "seasonal",
        Seasonal,
        lambda f: _series(Seasonal, f, period=f["period"], ridge=f["ridge"]),
        **_SERIES,
        period=whole(2)(lambda term: term.period),
        ridge=_RIDGE,
    ),
    Record(
        "midas",
        MIDAS,
        lambda f: MIDAS(f["name"], f["lags"], f["precision"], f["order"], f["ridge"]),
        name=_NAME,
        lags=ListOf(COLUMN)(lambda term: term.columns),
        precision=_PRECISION,
        order=whole(1, 2)(lambda term: term.order),
        ridge=_RIDGE,
    ),
    Record(
        "related",
        Related,
        lambda f: Related(
            f["name"],
            f["index"],
            f["precision"],
            inverse=LabelledPrecision(f["labels"], f["inverse"], f["log_determinant"], f["mean_variance"]),
        ),
        "`inverse` is that of the known covariance. `mean_variance` is the mean of that covariance's diagonal.",
        **_INDEXED,
        labels=LEVELS(lambda term: term.inverse.labels),
        inverse=SPARSE(lambda term: term.inverse.matrix),
        log_determinant=NUMBER(lambda term: term.inverse.log_det),
        mean_variance=POSITIVE(lambda term: term.inverse.mean_variance),
    ),
    Record(
        "parametric_midas",
        MIDASParametric,
        lambda f: MIDASParametric(
            f["name"], f["lags"], f["kernel"], f["shapes"][0], f["shapes"][1], f["prior_precision"]
        ),
        name=_NAME,
        lags=ListOf(COLUMN)(lambda term: term.columns),
        kernel=choice(*KERNELS)(lambda term: term.kernel),
        shapes=ListOf(SETTING, 2, 2)(lambda term: term.shapes),
        prior_precision=POSITIVE(lambda term: term.prior_precision),
    ),
    Record(
        "dynamic_spatial_panel",
        DynamicSpatialPanel,
        lambda f: DynamicSpatialPanel(**f),
        name=_NAME,
        unit=COLUMN(lambda term: term.unit),
        time=COLUMN(lambda term: term.time),
        graphs=Named(_GRAPH)(lambda term: term.graphs),
        rho=_RHO,
        gamma=SETTING(lambda term: term.gamma),
        eta=SETTING(lambda term: term.eta),
        precision=_PRECISION,
    ),
    Record("besag", Besag, lambda f: _series(Besag, f, graph=f["graph"], scale=f["scaled"]), **_AREAL, scaled=_SCALED),
    Record(
        "bym2",
        BYM2,
        lambda f: _series(BYM2, f, graph=f["graph"], phi=f["phi"]),
        **_AREAL,
        phi=SETTING(lambda term: term.phi),
    ),
    Record(
        "proper_car", ProperCAR, lambda f: _series(ProperCAR, f, graph=f["graph"], rho=f["rho"]), **_AREAL, rho=_RHO
    ),
    Record("sar", SAR, lambda f: _series(SAR, f, graph=f["graph"], rho=f["rho"]), **_AREAL, rho=_RHO),
    Record(
        "space_time",
        SpaceTime,
        lambda f: SpaceTime(
            f["name"],
            f["space"],
            f["time"],
            f["graph"],
            f["interaction"],
            f["order"],
            f["precision"],
            f["scaled"],
            by=f["by"],
        ),
        name=_NAME,
        space=COLUMN(lambda term: term.space),
        time=COLUMN(lambda term: term.time),
        graph=(_GRAPH | None)(lambda term: term.graph),
        interaction=TEXT(lambda term: term.interaction),
        order=whole(1, 2)(lambda term: term.order),
        precision=_PRECISION,
        scaled=_SCALED,
        by=_MULTIPLIER,
    ),
    Record(
        "matern",
        Matern,
        lambda f: Matern(**f),
        "A `mesh` that is a number is the longest edge.",
        name=_NAME,
        coordinates=ListOf(COLUMN, 1, 2)(lambda term: term.coordinates),
        range=(SETTING | None)(lambda term: term.range),
        sd=(SETTING | None)(lambda term: term.sd),
        mesh=(POSITIVE | MESH | _REFINED_MESH | None)(lambda term: term.mesh),
        lonlat=FLAG(lambda term: term.lonlat),
        nu=(POSITIVE | None)(lambda term: term.nu, default=None),
        sphere=FLAG(lambda term: term.sphere, default=False),
        boundary=(POLYGON | None)(lambda term: term.boundary, default=None),
        anisotropic=FLAG(lambda term: term.anisotropic, default=False),
        minor_range=(SETTING | None)(lambda term: term.minor_range, default=None),
        angle=(SETTING | None)(lambda term: term.angle, default=None),
        **_COPIES,
    ),
    Record(
        "custom_term",
        CustomTerm,
        lambda f: CustomTerm(f["name"], f["columns"], f["design"], f["structure"], f["precision"]),
        name=_NAME,
        columns=NAMES(lambda term: term.columns),
        design=(SPARSE | CODE)(lambda term: term.design),
        structure=(SPARSE | None)(lambda term: term.structure),
        precision=_PRECISION,
    ),
    name="term",
)
TERM.add(
    Record(
        "copy",
        Copy,
        lambda f: Copy(f["submodel"], f["term"], f["scale"], f["prefix"]),
        submodel=TEXT(lambda term: term.source),
        term=TERM(lambda term: term.term),
        scale=(NUMBER | None)(lambda term: term.scale),
        prefix=_PREFIX,
    )
)
