"""Reading a graph from a file."""

import json
from itertools import islice
from os import PathLike
from typing import Any

from nestla.arguments import as_path
from nestla.data.files.text import read_small_text
from nestla.errors import ConfigurationError

MOST_BYTES = 100_000_000


def load_graph_file(path: str | PathLike[str]) -> dict[str, Any]:
    """A mapping from each node to its neighbours.

    A `.json` file holds the mapping itself. Any other is in R-INLA's format: the number of nodes and then, for
    each node, its id, its number of neighbours and their ids. Ids run from 1, and are returned as strings.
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
    tokens = text.split()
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
        for outside in (each for each in (node, *neighbours) if not 1 <= each <= count):
            raise ValueError(f"ids must run from 1 to {count}, but it has {outside}")
        entries.append((str(node), list(map(str, neighbours))))
    if next(numbers, None) is not None:
        raise ValueError(f"numbers are left over after its {count} nodes")
    return _without_repeats(entries)
