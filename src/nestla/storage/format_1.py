"""The upgrade of format 1, which release 0.1.0 wrote, to a plain document of format 2.

This module is frozen. It works on dictionaries and arrays alone, imports nothing of nestla's, and is the one place
that knows the names of that release's classes and attributes. A field that format 2 gains later is not added here: its
default in the schema is the value for these files.

Format 1 holds each object as its class's name and its attributes. Nothing is checked here that the schema checks.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

Plain = dict[str, Any]

MOST_OBJECTS = 5_000_000
# The constants of that release on which a saved model's numbers depend
_VAGUE_SD = 1000.0
_SIGMA_FLOOR = 0.01
_VARIANCE_MARGINS = (1e-6, 1e-8)


class TooManyObjects(ValueError):
    """References to references can make a small file stand for a vast one."""


def upgraded(kind: str, content: Any, arrays: Mapping[str, Any]) -> Plain:
    """Return the document for a file's `content`, in which arrays already stand. `arrays` has its lone times."""
    saved = _Decoder(arrays).decode(content)
    with np.errstate(all="ignore"):
        return _model(saved["fit"], saved.get("formula")) if kind == "model" else _draws(saved)


class _Object(dict[str, Any]):
    """The attributes of an object, and the name of its class."""

    name: str
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Decoder:
    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays
        self._seen: list[tuple[_Object, int]] = []
        self._count = 0  # of objects, with each reference written out

    def decode(self, value: Any) -> Any:
        """Return lists for all collections, and a list of pairs for a dictionary whose keys are not text."""
        if isinstance(value, list):
            return value if set(map(type, value)) == {str} else [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        [(tag, content)] = value.items()
        before, content = self._count, self.decode(content)
        match tag:
            case "object":
                self._count += 1
                found = _Object(content[1] if isinstance(content[1], dict) else {"state": content[1]})
                found.name = content[0]
                self._seen.append((found, self._count - before))
                return found
            case "same":
                found, count = self._seen[content]
                self._count += count
                if self._count > MOST_OBJECTS:
                    raise TooManyObjects(f"A saved file may stand for {MOST_OBJECTS:,} objects; this has more.")
                return found
            case "dict":
                return dict(content) if all(isinstance(key, str) for key, _ in content) else content
            case "sparse":
                return _matrix(*content)
            case "scalar":
                return self._arrays[content][()]
            case "float":
                return float(content)
            case "member":
                return content[1].lower()
            case "tuple" | "frozenset" | "set" | "slice" | "index":
                return content
        raise ValueError(f"Format 1 has no '{tag}'.")


def _record(kind: str, **fields: Any) -> Plain:
    return {"kind": kind, **fields}


def _matrix(values: Any, rows: Any, columns: Any, *shape: int) -> Plain:
    return _record("sparse_matrix", shape=list(shape), rows=rows, columns=columns, values=values)


def _named(mapping: Mapping[str, Any]) -> list[list[Any]]:
    return [[name, _plain(item)] for name, item in mapping.items()]


def _extended(value: float) -> Any:
    return float(value) if math.isfinite(value) else str(value)


def _pairs(mapping: Any) -> list[Any]:
    """Return the items of a dictionary whose keys are objects. An empty one was decoded as a dictionary."""
    return list(mapping or ())


def _plain(value: Any) -> Any:
    """Return the record for any of the small objects, and any other value as it is."""
    if isinstance(value, _Object):
        return _SMALL[value.name](value)
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _copy(kind: str, *same: str, **renamed: Any) -> Callable[[Any], Plain]:
    """Return the upgrade that copies attributes to fields. Each of `renamed` is an attribute or a function."""
    sources = {name: name for name in same} | renamed
    return lambda old: _record(
        kind, **{field: source(old) if callable(source) else _plain(old[source]) for field, source in sources.items()}
    )


def _ends(name: str) -> Callable[[Any], Any]:
    return lambda old: old[name] and list(map(_extended, old[name]))


def _parameter(index: int) -> Callable[[Any], Any]:
    return lambda block: _plain(block["parameters"][index])


_LOCATION = {"sigma_floor": lambda _: _SIGMA_FLOOR}
_SURVIVAL = {"link": "link", "event": "event", "entry": "entry", "typical_log_time": "typical"}
_HAZARDS = _SURVIVAL | {"log_time_unit": "origin"}
_SERIES = ("name", "index", "precision", "group", "over", "group_rho")

_SMALL: dict[str, Callable[[Any], Plain]] = {
    # Expressions, priors and hyperparameters
    "Node": _copy("expression", "value", operator="kind", operands="args"),
    "Code": _copy("unsaved_function", "description"),
    "MonotoneSpline": _copy("monotone_spline", "knots", "anchor"),
    "GaussianPrior": _copy("normal", "mean", "precision"),
    "PCPrecision": _copy("pc_precision", "upper_sd", "alpha"),
    "PCRange": _copy("pc_range", "lower", "alpha", "dimension"),
    "PCBYM2Phi": _copy("pc_mixing", "upper", "alpha"),
    "MixingPrior": _copy(
        "pc_mixing_on_graph", declared="_declared", log_derivatives="_log_slopes", largest_distance="_farthest",
        rate="_rate",
    ),
    "UnsavedPrior": _copy("unsaved_prior", "description"),
    "Hyperparameter": _copy("declared_hyperparameter", "name", "initial", "prior", "transform", "lower", "upper"),
    "LogVariance": _copy("log", "power", "unit"),
    "Interval": _copy("logit", range=lambda old: [old["low"], old["high"]]),
    "Parameter": _copy(
        "hyperparameter", "name", "scale", "prior", "prior_scale", "default_prior", estimated="is_free",
        typical="start", limits=_ends("limits"), declared_limits="given_limits", variance_share="marginal_share",
        uniform_range=_ends("uniform_over"), uniform_in_value="is_linear",
    ),
    # Families
    "Gaussian": _copy("gaussian", "link", "sigma", **_LOCATION),
    "StudentT": _copy("student_t", "link", "sigma", "df", **_LOCATION),
    "Bernoulli": _copy("bernoulli", "link"),
    "Binomial": _copy("binomial", "link", "trials"),
    "Poisson": _copy("poisson", "link"),
    "NegativeBinomial": _copy("negative_binomial", "link", "phi"),
    "ZeroInflatedPoisson": _copy("zero_inflated_poisson", "link", "zero"),
    "ZeroInflatedNegativeBinomial": _copy("zero_inflated_negative_binomial", "link", "phi", "zero"),
    "Gamma": _copy("gamma", "link", "phi"),
    "Beta": _copy("beta", "link", "phi"),
    "Tweedie": _copy("tweedie", "link", "phi", "power", "lowest_power"),
    "Ordinal": _copy("ordinal", "link", "levels", "counts"),
    "CustomFamily": _copy(
        "custom_family", "name", "link", "sampler", "distribution", support="responses", log_density="logpdf",
        parameters=lambda old: _named(old["estimate"]), ranges=lambda old: _named(old["ranges"]),
    ),
    "WeibullSurv": _copy("weibull", "shape", **_HAZARDS),
    "ExponentialSurv": _copy("exponential", **_HAZARDS),
    "Latent": _copy("lognormal_frailty", "baseline", "frailty_sd", **_HAZARDS),
    "LatentBinary": _copy("binary_lognormal_frailty", "baseline", "frailty_sd", **_HAZARDS),
    "RoystonParmar": _copy("royston_parmar", "spline", **_SURVIVAL),
    "SurvivalLocationScale": _copy("survival_location_scale", "spline", scale_varies="has_scale", **_SURVIVAL),
    "SurvivalMarginalSlope": _copy("survival_marginal_slope", "spline", "frailty_sd", **_SURVIVAL),
    "TransformationNormal": _copy(
        "transformation_normal", "link", "spline", typical_response="typical", scale_varies="has_scale"
    ),
    "BinomialLocationScale": _copy("binomial_location_scale", "link", "base"),
    "BernoulliMarginalSlope": _copy("bernoulli_marginal_slope", "link", "base", "frailty_sd", marginal_link="marginal"),
    "LinkWiggle": _copy("flexible_link", "link", "base", "spline"),
    # Terms
    "Graph": _copy("graph", "nodes", "weights", from_edge_table="is_edge_table"),
    "Mesh": _copy("mesh", "vertices", "cells"),
    "DefaultMesh": _copy("refined_default_mesh", "boxes"),
    "Margin": _copy(
        "margin", "basis", "k", "degree", "period", covariates="nodes", k_was_given="k_is_given", penalty_order="order"
    ),
    "Wiggle": _copy("monotone_spline_options", "internal_knots", "double_penalty", difference_orders="orders"),
    "Fixed": lambda old: _copy("fixed", "prior_precision", "prefix")(old) | _right_side(old["formula"]),
    "Slopes": _copy(
        "fixed_without_intercept", "prior_precision", "prefix", formula=lambda _: None, products="formula",
        centring_distance=lambda old: _extended(old["keeps_origins"]),
    ),
    "Scalar": _copy("family_coefficient", "name", "prior_sd", "unit"),
    "RandomEffects": _copy("random_effects", "effects", "group", "correlated", "prefix"),
    "IID": _copy("iid", "name", "index", "precision"),
    "Smooth": _copy("smooth", "name", "margins", "by", "double_penalty", interaction_only="is_interaction"),
    "FactorSmooth": _copy("factor_smooth", "name", "margin", "group", "by"),
    "ShapedSmooth": _copy("shaped_smooth", "name", "covariate", "shape", "k", "by"),
    "Baseline": _copy("baseline", "by", typical_slope="slope", options="wiggle"),
    "LinkSlopes": _copy("link_slopes", options="wiggle"),
    "RW1": _copy("rw1", *_SERIES),
    "RW2": _copy("rw2", *_SERIES),
    "AR1": _copy("ar1", *_SERIES, "rho"),
    "Seasonal": _copy("seasonal", *_SERIES, "period", "ridge"),
    "MIDAS": _copy("midas", "name", "precision", "order", "ridge", lags="columns"),
    "Besag": _copy("besag", *_SERIES, "graph", scaled="scale"),
    "BYM2": _copy("bym2", *_SERIES, "graph", "phi"),
    "ProperCAR": _copy("proper_car", *_SERIES, "graph", "rho"),
    "SAR": _copy("sar", *_SERIES, "graph", "rho"),
    "SpaceTime": _copy(
        "space_time", "name", "space", "time", "graph", "interaction", "order", "precision", scaled="scale"
    ),
    "Matern": _copy("matern", "name", "coordinates", "range", "sd", "mesh", "lonlat", "group", "over", "group_rho"),
    "CustomTerm": _copy("custom_term", "name", "columns", "design", "structure", "precision"),
    "LinearPredictor": _copy("predictor", "terms", "offsets", parameter="dispersion"),
    "Equation": _copy("constraint", "coefficients", "value"),
    # The parts of what terms learned
    "Factor": _copy("factor", "name", "expression", "levels", "reference"),
    "Covariate": _copy("covariate", "name", "expression", holds_dates="is_date"),
    "Coding": lambda old: _coding(old),
    "Bounds": _copy("slope_limits", columns="places", origins="base", scales="scale", two_sided="is_interval"),
    "Grouping": _copy("grouping", factors="_factors", cells="_cells"),
    "Multiplier": _copy("multiplier", "covariate", unit="typical"),
    "Curve": lambda old: (
        _copy("b_spline", "margin", "covariate", "k", distinct_values="supported")(old)
        | dict(zip(("breaks", "degree", "cyclic"), old["spline"]["state"], strict=True))
    ),
    "Surface": lambda old: (
        _copy("thin_plate", "margin", covariates="_covariates", distinct_values="supported")(old)
        | _PLATE(old["_plate"])
    ),
    "Timeline": _copy(
        "time_index", "positions", expression="_expression", levels="_levels", read_as="_reading",
        observed_span="span", time_zone="_zone", origin="_origin", step="_step",
        month_shift=lambda old: None if old["_month_shift"] is None else int(old["_month_shift"].astype(np.int64)),
    ),
    # The rest
    "Separation": _copy("separation", "message", coefficients="names"),
    "SamplingConfig": _copy(
        "sampler_settings", "seed", draws_per_chain="n_samples", warmup="n_warmup", chains="n_chains",
        target_acceptance="target_accept",
    ),
}  # fmt: skip
_PLATE: Callable[[Any], Plain] = _copy(
    "thin_plate", "penalties", order="_order", centre="_center", radius="_radius", knots="_knots", weights="_weights"
)


def _right_side(formula: Any) -> Plain:
    return {"formula": formula} if isinstance(formula, str) else {"formula": None, "products": _plain(formula)}


def _coding(old: _Object) -> Plain:
    covariates = _pairs(old["covariates"])
    nodes, factors, products = [node for node, _ in covariates], list(map(id, old["factors"])), []
    for run, standards in old["_standards"]:
        contrasts = [
            _record("contrast", factor=factors.index(id(own["factor"])), every_level=own["full"], stride=stride)
            for own, stride in zip(run["contrasts"], run["strides"], strict=True)
        ]
        by_place = {nodes.index(node): standard for node, standard in _pairs(standards)}
        powers = [
            _record("power", covariate=place, power=power, origin=by_place[place][0], unit=by_place[place][1])
            for place, power in sorted((nodes.index(node), power) for node, power in run["powers"])
        ]
        products.append(_record("product", first_column=run["first"], contrasts=contrasts, powers=powers))
    return _record(
        "design_columns",
        column_names=old["names"],
        column_terms=old["terms"],
        factors=_plain(old["factors"]),
        covariates=[_plain(covariate) for _, covariate in covariates],
        products=products,
    )


def _coefficient_prior(block: _Object) -> Plain | None:
    if (precision := block["precision"]).name != "Constant":
        return None
    value, order = precision["_value"], np.lexsort((precision["cols"], precision["rows"]))
    lower = _matrix(value["entries"][order], precision["rows"][order], precision["cols"][order], *[block["size"]] * 2)
    return _record("constant_precision", lower_triangle=lower, log_determinant=value["log_det"])


def _effects(kind: str, **own: Any) -> Callable[[Any], Plain]:
    return _copy(kind, groups="_grouping", effects="_coding", prefix="_prefix", hyperparameters="parameters", **own)


def _group(block: _Object) -> Plain:
    if block["precision"].name == "Scaled":
        return _copy("exchangeable_levels", groups="_grouping", variance=_parameter(0))(block)
    return _effects("independent_effects")(block)


def _penalties(block: _Object) -> Any:
    """Return the diagonals of the first curve's penalties, which the others repeat."""
    parts, covered = block["precision"]["parts"], block["precision"]["rows"]
    penalties = np.zeros((len(parts) // len(block["_curves"]), block["basis"][0].shape[1]))
    is_own = covered < penalties.shape[1]
    penalties[:, covered[is_own]] = parts[: len(penalties), is_own]
    return penalties


def _log_slope_prior(block: _Object) -> Plain:
    """Each curve's part of the matrices is the same."""
    rotation = block["basis"][0] if block.name == "LinkBlock" else block["bounds"]["rotation"]
    own = slice(block["size"] if block.name == "LinkBlock" else block["_run"])
    return _record(
        "log_slope_prior",
        rotation=rotation[own, own],
        fixed_precision=block["precision"]["_fixed"][own, own],
        penalties=block["precision"]["_parts"][:, own, own],
        smoothing_parameters=_plain(block["parameters"]),
    )


def _second_run(block: _Object) -> Any:
    """Return the diagonal of the second part of a stacked precision."""
    stacked = block["precision"]
    return stacked["_entries"][(stacked["_run_of_entry"] == 1) & (stacked["rows"] == stacked["cols"])]


def _pattern_precision(block: _Object) -> float:
    first = block["constraints"]["matrix"][0]
    return float(_second_run(block)[0] / (first @ first))


def _scaling(block: _Object) -> Any:
    """Return the ratio of the scaled structure's diagonal to the degrees, of which an island's is 1."""
    links, precision = block["_graph"]["weights"], block["precision"]
    weights = sparse.coo_array(
        (links["values"], (links["rows"], links["columns"])), (len(block["_graph"]["nodes"]),) * 2
    )
    degrees = weights.maximum(weights.T).sum(axis=1)
    if precision.name == "Mixture":
        return _second_run(block) / (degrees + (degrees == 0))
    return precision["_value"]["entries"][precision["rows"] == precision["cols"]] / (degrees + (degrees == 0))


def _longest_edge(block: _Object) -> float | None:
    if block["_resolution"]:
        return float(block["_resolution"]["edge"])
    return None if isinstance(mesh := block["_term"]["mesh"], _Object) else float(mesh)


def _null_space(block: _Object) -> Any:
    return block["constraints"]["matrix"][:, : block["_count"]].T if "constraints" in block else block["_free"]


def _inner(name: str) -> Callable[[Any], Plain]:
    return lambda block: _block(block[name])


def _block(old: _Object) -> Plain:
    return _BLOCKS[old.name](old)


_MARGINS = {"variance_margins": lambda _: list(_VARIANCE_MARGINS)}
_TIMES = {"index": "_times", "variance": _parameter(0)}
_AREAS = {"index": "_expression", "variance": _parameter(0)}

_BLOCKS: dict[str, Callable[[Any], Plain]] = {
    "FixedBlock": _copy(
        "fixed_effects", columns="_coding", prior_mean="center", vague="flat", prior_precision=_coefficient_prior,
        limits=lambda old: _plain(old.get("bounds")),
    ),
    "SlopesBlock": _copy(
        "fixed_slopes", with_intercept=_inner("_whole"),
        centred=lambda old: len(old["notes"]) > len(old["_whole"]["notes"]),
    ),
    "ScalarBlock": _copy("single_coefficient", prior_mean="center"),
    "GroupBlock": _group,
    "CorrelatedBlock": _effects("correlated_effects", **_MARGINS),
    "UnstructuredBlock": _effects(
        "unstructured_effects", variance_floor=lambda old: old["precision"]["_entry"]["smallest"], **_MARGINS
    ),
    "SmoothBlock": _copy(
        "penalised_spline", axes="_axes", by_factor="_factor", by_covariate="_multiplier", bases="basis",
        penalties=_penalties, smoothing_parameters="parameters",
    ),
    "FactorSmoothBlock": _copy(
        "random_curves", axis="_axis", groups="_grouping", by_covariate="_multiplier", basis="_vectors",
        penalties="_parts", smoothing_parameters="parameters",
    ),
    "ShapedBlock": _copy(
        "shaped_spline", covariate="_covariate", spline="_spline", by_factor="_factor", prior=_log_slope_prior,
        typical_slope=lambda old: float(old["bounds"]["scale"][0]), column_means="_means",
    ),
    "BaselineBlock": _copy("baseline_spline", by_factor="_factor", prior=_log_slope_prior),
    "LinkBlock": _copy("link_spline", prior=_log_slope_prior),
    "RW1Block": _copy("first_order_walk", **_TIMES),
    "RW2Block": _copy("second_order_walk", free_slope="_has_slope", **_TIMES),
    "AR1Block": _copy("autoregressive_series", correlation=_parameter(1), **_TIMES),
    "SeasonalBlock": _copy("seasonal_series", pattern_precision=_pattern_precision, **_TIMES),
    "LagBlock": _copy(
        "distributed_lags", lags="_expressions", profiles="_profiles", variance=_parameter(0),
        penalties=lambda old: old["precision"]["_entries"][old["precision"]["_run_of_entry"] == 0],
        free_precision=lambda old: float(_second_run(old)[0]),
    ),
    "GraphBlock": _copy("independent_areas", **_AREAS),
    "BesagBlock": _copy(
        "intrinsic_field", scaling=_scaling, log_determinant=lambda old: old["precision"]["_value"]["log_det"], **_AREAS
    ),
    "BYM2Block": _copy(
        "noise_and_intrinsic_field", scaling=_scaling, log_determinant=lambda old: old["precision"]["_log_det"],
        mixing=_parameter(1), **_AREAS,
    ),
    "ProperCARBlock": _copy("conditional_autoregression", correlation=_parameter(1), **_AREAS),
    "SARBlock": _copy("simultaneous_autoregression", correlation=_parameter(1), **_AREAS),
    "MaternBlock": _copy(
        "matern_field", mesh="_mesh", variance=_parameter(0), range=_parameter(1), longest_edge=_longest_edge,
        coordinates=lambda old: _plain(old["_plane"]["_axes"]), projection=lambda old: old["_plane"]["_frame"],
        at_finest_default=lambda old: bool(old["_resolution"]) and old["_resolution"]["filled"] is None,
    ),
    "CustomBlock": _copy(
        "custom_effect", null_space=_null_space, free_directions="_free", row_width="_width", variance=_parameter(0),
        pinned=lambda old: old["constraints"]["pins"] if "constraints" in old else np.zeros(0, np.int64),
        log_determinant=lambda old: old["precision"]["_value"]["log_det"],
    ),
    "ProductBlock": _copy("kronecker_product", outer=_inner("_outer"), inner=_inner("_inner"), separator="_separator"),
    "RebasedBlock": _copy("change_of_basis", original=_inner("_block"), basis="_basis"),
}  # fmt: skip


def _specification(old: _Object) -> Plain:
    response = _copy("response", "family", "predictors", "weights", "frequencies", outcome="response")(old)
    return _record(
        "specification",
        responses=[response | {"priors": _named(old["priors"]), "absent": sorted(old["vanished"])}],
        constraints=_plain(old["constraints"]),
        integrated=old["is_integrated"],
        corrected_errors=old["is_widened"],
        vague_sd=_VAGUE_SD,
    )


def _learned_response(structure: _Object) -> Plain:
    """Format 1 has a unit for each coefficient, which is 1 for those with bounds."""
    bounds, predictors = structure["columns"]["bounds"], []
    has_unit = ~np.isin(np.arange(structure["units"].size), bounds["places"] if bounds else [])
    for k, predictor in enumerate(structure["description"]["predictors"]):
        own = [placed for placed in structure["blocks"] if placed["predictor"] == k]
        blocks = {placed["block"]["name"]: _block(placed["block"]) for placed in own}
        spans = [slice(*placed["coefficients"]) for placed in own]
        units = [float(unit) for span in spans for unit in structure["units"][span][has_unit[span]][:1]]
        terms = [blocks.pop(_term_name(term, blocks), None) for term in predictor["terms"]]
        if blocks:
            raise ValueError("A block belongs to no term.")
        predictors.append(_record("learned_predictor", unit=units[0] if units else 1.0, terms=terms))
    moments = structure["response"]["moments"]
    return _record(
        "learned_response",
        mean=moments["mean"],
        variance=moments["variance"],
        mean_weight=moments["weight"],
        hyperparameters=_plain(structure["response"]["parameters"]),
        predictors=predictors,
    )


def _term_name(term: _Object, waiting: Mapping[str, Plain]) -> str | None:
    """Random effects compute their names, but each has a block, and the blocks are in the order of the terms."""
    if term.name in ("Fixed", "Slopes"):
        return f"{term['prefix']}fixed"
    return term["name"] if "name" in term else next(iter(waiting), None)


def _note_on_scales(response: _Object) -> str:
    keywords = sorted({auxiliary["keyword"] for auxiliary in response["predicted"] if auxiliary["keyword"]})
    return (
        f"The coefficients of the {' and '.join(keywords)} maximise the marginal likelihood with the others "
        "integrated out, as a dispersion does in REML. With so few rows to each effect the joint mode is biased."
    )


def _model(fit: Plain, formula: Plain | None) -> Plain:
    structure, record, aliasing, mixture = fit["structure"], fit["record"], fit["aliasing"], fit.get("mixture")
    numbers = np.arange(structure["units"].size)
    places = np.concatenate([numbers[slice(*placed["coefficients"])] for placed in structure["blocks"]])
    ranks, names = np.argsort(places), [parameter["name"] for parameter in structure["parameters"]]
    learned = _record(
        "learned_state",
        responses=[_learned_response(structure)],
        columns=record["column_names"],
        time_zones=_named(record["zones"]),
        aliased=ranks[aliasing["coefficients"]],
        null_vector=None if aliasing["probe"] is None else aliasing["probe"][places],
    )
    report = _record(
        "report",
        rows=fit["totals"]["rows"],
        total_frequency=fit["totals"]["frequency"],
        log_constant=fit["totals"]["log_constant"],
        deviance=_extended(fit["deviance"]),
        evaluations=record["evaluations"],
        newton_iterations=fit["iterations"],
        exact_optimum=record["is_exact_optimum"],
        on_boundary=[name for name, is_stuck in zip(names, record["at_boundary"], strict=True) if is_stuck],
        separation=_plain(record["separation"]),
        integration=mixture and _integration_report(mixture),
        notes=formula["notes"] if formula else [],
        warnings=record["cautions"],
        estimator_notes=[] if record["is_joint_mode"] else [_note_on_scales(structure["response"])],
        trace=[],
    )
    return _record(
        "model",
        formula=formula and _formula(formula),
        specification=_specification(structure["description"]),
        learned_state=learned,
        posterior=_posterior(fit, names, places, ranks),
        report=report,
    )


def _formula(old: Plain) -> Plain:
    return _record("formula", text=old["formula"], table_type=old["trained_on"], term_names=_named(old["terms"]))


def _integration_report(mixture: _Object) -> Plain:
    optimised = [[name, _extended(value)] for name, value in mixture["optimised"].items()]
    priors, active = _named(mixture["priors"]), mixture["active_bounds"]
    return _record("integration_report", priors=priors, optimised=optimised, active_bounds=active)


def _by_name(names: list[str], values: Any) -> list[list[Any]]:
    return [[name, item] for name, item in zip(names, values, strict=True)]


def _posterior(fit: Plain, names: list[str], places: Any, ranks: Any) -> Plain:
    """Format 1 has the information as its sparse entries, and then the columns of the border, row by row."""
    pattern, leeway, mixture = fit["pattern"], fit["record"]["leeway"], fit.get("mixture")
    count = pattern["rows"].size

    def component(weight: float, theta: Any, expansion: _Object) -> Plain:
        return _record(
            "component",
            weight=float(weight),
            hyperparameters=_by_name(names, theta.tolist()),
            point=expansion["x"][places],
            log_likelihood=expansion["value"],
            gradient=expansion["gradient"][places],
            information_columns=expansion["hessian"][count:].reshape(places.size, pattern["border_size"])[places],
            information_entries=expansion["hessian"][:count],
        )

    components, integration = [component(1.0, fit["theta"], fit["expansion"])], None
    if mixture:
        integration = _record(
            "integration",
            peak=components[0],
            log_marginal_likelihood=mixture["log_evidence"],
            latent_strategy=mixture["strategy"],
            quantiles=_by_name(names, mixture["quantiles"].T),
            skewness=fit["label_thirds"],
        )
        each = zip(mixture["weights"], mixture["thetas"], mixture["expansions"], strict=True)
        components = [component(*own) for own in each]
    whole, rows, columns = ranks[pattern["sparse_size"] :], ranks[pattern["rows"]], ranks[pattern["cols"]]
    covariance = leeway and _record(
        "hyperparameter_covariance", root=_by_name(names, leeway["theta"]), coefficient_shifts=leeway["x"][places]
    )
    return _record(
        "posterior",
        components=components,
        sparsity=_record("sparsity", whole_columns=whole, rows=rows, columns=columns),
        hyperparameter_covariance=covariance,
        integration=integration,
        joint_mode=fit["record"]["is_joint_mode"],
    )


def _draws(old: Plain) -> Plain:
    fit, thetas = old["fit"], old["thetas"]
    names = [parameter["name"] for parameter in fit["structure"]["parameters"]] if fit else []
    return _record(
        "draws",
        coefficients=old["samples"],
        coefficient_names=old["coefficient_names"],
        latent_coefficients=old["hidden"],
        hyperparameters=None if thetas is None else _by_name(names, thetas.T),
        method=old["method"],
        model_class=old["model_class"],
        link=old["family_kind"],
        settings=_plain(old["config"]),
        rhat=_extended(old["rhat"]),
        effective_sample_size=_extended(old["ess"]),
        divergences=old["n_divergent"],
        pareto_k=None if old["pareto_k"] is None else _extended(old["pareto_k"]),
        statistics=_named(old["statistics"]),
        model=fit and _model(fit, None),
    )
