"""This module looks up the term that each `copy(other, term)` names."""

from collections.abc import Mapping
from dataclasses import replace

from nestla.errors import concerning, listing, plain_spelling, suggestion
from nestla.frontend.request import Request
from nestla.frontend.sides import RightSide
from nestla.terms.base import Term
from nestla.terms.shared.copy import Copy, CopyCall


def with_copies_resolved(requests: Mapping[str, Request]) -> dict[str, Request]:
    """Return the submodels' requests with each copy holding the term that it names."""
    resolved = {}
    for name, request in requests.items():
        with concerning(name):
            main, *others = (_resolved(side, name, requests) for side in request.sides)
            resolved[name] = replace(request, main=main, further=dict(zip(request.further, others, strict=True)))
            resolved[name].require_roles_apart()
    return resolved


def _resolved(side: RightSide, owner: str, requests: Mapping[str, Request]) -> RightSide:
    terms, renamed = list(side.terms), {}
    for index, term in enumerate(terms):
        if isinstance(term, CopyCall):
            terms[index] = copy = _looked_up(term, requests)
            renamed[term.name] = copy.name
            if copy.source == owner and any(copy.term.name == own.name for own in terms):
                raise term.call.error(f"{copy.term.name} is in this formula already, so its copy would add nothing.")
    names = {text: [renamed.get(name, name) for name in short] for text, short in side.names.items()}
    return replace(side, terms=terms, names=names)


def _looked_up(call: CopyCall, requests: Mapping[str, Request]) -> Copy:
    other, node = call.call.positional
    if (source := str(other.value)) not in requests:
        raise other.error(f"There is no submodel '{source}' to copy from. {suggestion(source, requests)}")
    request, text = requests[source], str(node.value) if node.kind == "string" else node.text
    terms: dict[str, Term] = {term.name: term for side in request.sides for term in side.terms}
    spellings = {name: [name] for name in terms} | {k: own for side in request.sides for k, own in side.names.items()}
    names = next((own for spelling, own in spellings.items() if plain_spelling(spelling) == plain_spelling(text)), [])
    if len(names) > 1:
        raise node.error(f"'{text}' is several terms of '{source}'. Copy {listing(names)} one at a time.")
    if not names:
        if any(plain_spelling(text) == plain_spelling(own) for own in request.main.all_terms[0].components()):
            raise node.error(
                f"'{text}' is a fixed effect of '{source}'. For a multiple of it, write it in this formula."
            )
        known = [name for name, term in terms.items() if not isinstance(term, CopyCall)]
        raise node.error(f"The submodel '{source}' has no term '{text}' to copy. {suggestion(text, known)}")
    if isinstance(term := terms[names[0]], CopyCall):
        raise node.error(f"'{text}' is itself a copy. Copy its original, from '{term.call.positional[0].value}'.")
    return Copy(source, term.with_graphs(request.graphs or {}), call.scale, call.prefix)
