"""Reading a graph from a file."""

import json
import re
from itertools import islice
from os import PathLike
from typing import Any

from nestla.arguments import as_path
from nestla.data.files.text import read_small_text
from nestla.errors import ConfigurationError

MOST_BYTES = 100_000_000  # A higher limit admits larger maps, and lets a wrong file take more time and memory.


def load_graph_file(path: str | PathLike[str]) -> dict[str, Any]:
    """Return the mapping from each node to its neighbours that a file holds.

    A `.json` file holds the mapping itself. Any other is in R-INLA's format: the number of nodes and then, for
    each node, its id, its number of neighbours and their ids. Ids run from 0 or from 1, and are returned as they are
    written, as strings. `#` starts a comment.
    """
    path = as_path(path)
    text = read_small_text(path, MOST_BYTES)
    try:
        return _from_json(text) if path.suffix.lower() == ".json" else _from_inla(text)
    except json.JSONDecodeError as error:
        raise ConfigurationError(f"The graph file '{path}' cannot be read as JSON: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"The graph file '{path}' cannot be read: {error}.") from None


def _from_json(text: str) -> dict[str, Any]:
    graph = json.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(graph, dict):
        raise ValueError("it must hold a mapping from each node to its neighbours")
    return graph


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for node, neighbours in pairs:
        if node in mapping:
            raise ValueError(f"node {node} is listed twice")
        mapping[node] = neighbours
    return mapping


def _from_inla(text: str) -> dict[str, Any]:
    tokens = re.sub("#.*", "", text).split()
    for token in tokens:
        if not token.isdecimal():
            raise ValueError(f"it must hold whole numbers, but has '{token[:20]}'")
    numbers, entries = map(int, tokens), []
    if not (count := next(numbers, 0)):
        raise ValueError("it must start with the number of nodes")
    for done in range(count):
        node, degree = next(numbers, -1), next(numbers, -1)
        neighbours = list(islice(numbers, min(max(degree, 0), len(tokens))))
        if len(neighbours) != degree:
            raise ValueError(f"it ends after {done} of its {count} nodes")
        entries.append((node, neighbours))
    if next(numbers, None) is not None:
        raise ValueError(f"numbers are left over after its {count} nodes")
    first = min(1, *(node for node, _ in entries))
    for outside in (each for node, near in entries for each in (node, *near) if not first <= each < first + count):
        raise ValueError(f"ids must run from {first} to {first + count - 1}, but it has {outside}")
    return _without_repeats([(str(node), list(map(str, near))) for node, near in entries])
