"""All smooths share the way that they are named, read `by=` and set up their smoothing parameters."""

import math
from dataclasses import replace

import numpy as np

from nestla.formula.options import Options
from nestla.formula.tree import Node, name
from nestla.numerics.arrays import Floats
from nestla.parameters.declared import ESTIMATE
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import PRECISION
from nestla.terms.base import VAGUE_SD
from nestla.terms.training import Training
from nestla.terms.variables import underlying


def read_by(options: Options) -> Node | None:
    by = options.given.get("by")
    return name(str(by.value)) if by and by.kind == "string" else by


def smooth_name(options: Options, prefix: str) -> str:
    variables, by = ", ".join(node.text for node in options.call.positional), read_by(options)
    return f"{prefix}{options.call.function}({variables})" + (f":{underlying(by).text}" if by else "")


def smoothing_parameter(name: str, penalty: Floats, is_null: bool, curves: int, data: Training) -> Parameter:
    """Return the smoothing parameter of a diagonal `penalty` (p,), when the rows are split among `curves`.

    It starts where the penalty and the data weigh the same for the function a third of the way up the spectrum. That
    function's prior never gets vaguer than a fixed effect's, which keeps H well conditioned. `is_null` marks a penalty
    on the null space.
    """
    spectrum = np.sort(penalty[penalty > 0])
    middle = spectrum[spectrum.size // 3]
    typical = 0.25 * data.unit**2 if is_null else middle * curves / data.information
    parameter = data.settings.bind(ESTIMATE, name, PRECISION, math.log(typical))
    parameter = replace(parameter, marginal_share=float((1 / spectrum).sum() / penalty.size))
    if not is_null:
        parameter = replace(
            parameter, undersmoothed=math.log(spectrum[int(0.9 * spectrum.size)] * data.unit**2 / spectrum.size)
        )
    return parameter.within(high=math.log(middle * (VAGUE_SD * data.unit) ** 2))
