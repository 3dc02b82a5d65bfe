"""The saved form of a Gaussian family whose residuals are correlated, or have known standard deviations."""

from types import SimpleNamespace

from nestla.storage.blocks import COVARIATE, FACTOR, TIMELINE
from nestla.storage.schema import NOT_NEGATIVE, POSITIVE, TEXT, Either, Fields, ListOf, Record, whole
from nestla.storage.values import EXPRESSION, LEVELS, SETTING
from nestla.terms.residuals.base import Panel
from nestla.terms.residuals.exchangeable import Exchangeable
from nestla.terms.residuals.family import StructuredGaussian
from nestla.terms.residuals.serial import Autoregressive, Exponential
from nestla.terms.residuals.unstructured import Unstructured

_PANEL = {
    "visit": EXPRESSION(lambda structure: structure.panel.visit),
    "subject": ListOf(EXPRESSION)(lambda structure: structure.panel.subject),
}
_TYPICAL_GAP = POSITIVE(lambda structure: structure.typical_gap)
_VISITS = FACTOR(lambda structure: structure.factor)


def _panel(function: str, f: Fields) -> Panel:
    return Panel(function, f["visit"], f["subject"])


def _autoregressive(f: Fields) -> Autoregressive:
    times = f["times"](SimpleNamespace(name=(panel := _panel("ar1", f)).name))
    return Autoregressive(panel, times, f["lags_per_step"], f["spacing"], f["typical_gap"])


_CORRELATION = Either(
    Record(
        "ar1_residuals",
        Autoregressive,
        _autoregressive,
        "Every gap of the fit was a multiple of `spacing` lags.",
        **_PANEL,
        times=TIMELINE(lambda structure: structure.times),
        lags_per_step=POSITIVE(lambda structure: structure.unit),
        spacing=whole(1)(lambda structure: structure.spacing),
        typical_gap=_TYPICAL_GAP,
    ),
    Record(
        "exponential_residuals",
        Exponential,
        lambda f: Exponential(_panel("exp", f), f["time"], f["times"], f["typical_gap"]),
        **_PANEL,
        time=COVARIATE(lambda structure: structure.time),
        times=LEVELS(lambda structure: structure.times),
        typical_gap=_TYPICAL_GAP,
    ),
    Record(
        "exchangeable_residuals",
        Exchangeable,
        lambda f: Exchangeable(_panel("cs", f), f["visits"], f["most_rows"]),
        **_PANEL,
        visits=_VISITS,
        most_rows=whole(2)(lambda structure: structure.most_rows),
    ),
    Record(
        "unstructured_residuals",
        Unstructured,
        lambda f: Unstructured(_panel("us", f), f["visits"]),
        "Its hyperparameters are the later visits' sds over sigma, and then the partial correlations of a C-vine.",
        **_PANEL,
        visits=_VISITS,
    ),
    name="correlation",
)
STRUCTURED_GAUSSIAN = Record(
    "structured_gaussian",
    StructuredGaussian,
    lambda f: StructuredGaussian(
        f["sigma"], link=f["link"], sigma_floor=f["sigma_floor"], correlation=f["correlation"], known_sd=f["known_sd"]
    ),
    "Sigma multiplies any `known_sd`.",
    link=TEXT(lambda family: family.link),
    sigma=SETTING(lambda family: family.sigma),
    sigma_floor=NOT_NEGATIVE(lambda family: family.sigma_floor),
    correlation=(_CORRELATION | None)(lambda family: family.correlation),
    known_sd=(EXPRESSION | None)(lambda family: family.known_sd),
)
