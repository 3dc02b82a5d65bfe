"""Write api.md, the reference, from the docstrings. `make docs` runs this, and a test says when it is due."""

import dataclasses
import inspect
import re
from functools import cached_property
from pathlib import Path

import nestla
import nestla.sklearn
from nestla.families.base import Family
from nestla.priors import ScaleMixturePrior
from nestla.results.checking.check import Check
from nestla.results.declarative import Result
from nestla.terms.base import Term

PAGE = Path(__file__).with_name("api.md")
# Users receive these, and do not make them.
RETURNED = (
    nestla.Model, nestla.Summary, Check, nestla.SurvivalPrediction, nestla.PosteriorSamples, nestla.SamplingConfig,
    nestla.PosteriorPredictive, nestla.PairedPosteriorSamples, nestla.CumulativeIncidenceDraws, Result,
    nestla.JointModel, nestla.JointSamples,
)  # fmt: skip
# The methods of these are for the engines.
PARTS = {"Families": Family, "Effects": Term, "Shrinkage priors": ScaleMixturePrior, "Errors and warnings": Exception}


def sections():
    public = [getattr(nestla, name) for name in nestla.__all__]
    classes = [each for each in public if inspect.isclass(each) and each not in RETURNED]
    return {
        "Functions": [each for each in public if inspect.isfunction(each)],
        "What they return": RETURNED,
        "Models, priors and documents": [each for each in classes if not issubclass(each, tuple(PARTS.values()))],
        **{title: [each for each in classes if issubclass(each, base)] for title, base in PARTS.items()},
        "`nestla.inference`": [getattr(nestla.inference, name) for name in nestla.inference.__all__],
        "`nestla.sklearn`": [nestla.sklearn.NestlaRegressor, nestla.sklearn.NestlaClassifier],
    }


def reference():
    owners = {}
    paragraphs = ["# API reference", "This page is written from the docstrings by `make docs`."]
    for title, entries in sections().items():
        paragraphs.append(f"## {title}")
        for entry in entries:
            paragraphs += [f"### {entry.__name__}", *_usage(entry), _prose(entry.__name__, entry.__doc__)]
            if inspect.isclass(entry) and not issubclass(entry, tuple(PARTS.values())):
                paragraphs += _members(entry, owners)
    return "\n\n".join(paragraphs) + "\n"


def _usage(entry):
    """How it is called, or what fields it has."""
    if inspect.isfunction(entry):
        return [f"`{_call(entry.__name__, entry)}`"]
    if issubclass(entry, Exception):
        return ["Derives from " + " and ".join(f"`{base.__name__}`" for base in entry.__bases__) + "."]
    if entry not in RETURNED and entry.__name__ not in nestla.inference.__all__:
        return [f"`{_call(entry.__name__, entry)}`"]
    fields = dataclasses.fields(entry) if dataclasses.is_dataclass(entry) else ()
    names = [f"`{field.name}`" for field in fields if not field.name.startswith("_")]
    return [f"Fields: {', '.join(names)}."] * bool(names)


def _call(name, function):
    """The signature, without annotations or the fields that a fit fills in."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    hidden = {"self", "cls", *(field.name for field in fields if field.kw_only and not field.repr)}
    shown = [each for each in inspect.signature(function).parameters.values() if each.name not in hidden]
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in shown])
    return name + str(signature).replace("<factory>", "{}")


def _members(kind, owners):
    """A member that several classes share is described under the first, which `owners` remembers."""
    shared = {}
    for base in (base for base in kind.__mro__ if base.__module__.startswith("nestla")):
        for name, member in vars(base).items():
            is_value = isinstance(member, property | cached_property)
            is_method = inspect.isfunction(member) or isinstance(member, classmethod)
            if name.startswith("_") or not (is_value or is_method) or inspect.getattr_static(kind, name) is not member:
                continue
            if (owner := owners.setdefault(member, kind.__name__)) != kind.__name__:
                shared.setdefault(owner, []).append(f"`{name}`")
                continue
            usage = is_method and _call(name, getattr(kind, name))
            text = _prose(f"{kind.__name__}.{name}", member.__doc__)
            yield from (f"#### {kind.__name__}.{name}", *[f"`{usage}`"] * is_method, text)
    for owner, names in shared.items():
        yield f"`{kind.__name__}` shares these with [{owner}](#{owner.lower()}): {', '.join(names)}."


def _prose(name, docstring):
    """Markdown, in which an `Args:` block is a list."""
    if not docstring or docstring.startswith(f"{name}("):  # which is what a dataclass gives itself
        raise ValueError(f"{name} is public, and needs a docstring.")
    text, _, arguments = inspect.cleandoc(docstring).partition("Args:\n")
    return text + re.sub(r"(?m)^ {8}", "  ", re.sub(r"(?m)^ {4}(\w+):", r"- `\1`:", arguments))


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
