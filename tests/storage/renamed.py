"""Open saved files with a copy of nestla in which the attributes and classes of terms and families have other names.

The copy is made as each module is imported, so that the compiled kernels are still found in their cache. The arguments
are a folder that has files of the corpus saved in today's format, numbered from 0, and their names.
"""

import ast
import sys
from collections import namedtuple
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

TESTS, SOURCE = Path(__file__).parents[1], Path(find_spec("nestla").origin).parent
TREES = {path: ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}
SLOTS = {ast.Name: "id", ast.Attribute: "attr", ast.FunctionDef: "name", ast.ClassDef: "name", ast.arg: "arg"}
SLOTS[ast.alias] = "name"


def nodes_in(*packages):
    return [
        node for path, tree in TREES.items() if path.relative_to(SOURCE).parts[0] in packages for node in ast.walk(tree)
    ]


def chosen_names():
    """Return every private attribute, and the other attributes and classes whose names nothing outside relies on."""
    own, every = nodes_in("terms", "families", "parameters"), [n for tree in TREES.values() for n in ast.walk(tree)]
    attributes = {n.attr for n in own if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"}
    private = {name for name in attributes if name.startswith("_") and not name.startswith("__")}
    assigned = {n.attr for n in own if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    classes = {n.name for n in nodes_in("terms") if isinstance(n, ast.ClassDef)}
    outside = {name for kind in (np, np.ndarray, pd.Series, pd.Index, pa.Table, sparse.coo_array) for name in dir(kind)}
    outside |= {n.arg for n in every if isinstance(n, ast.keyword)} | {name for path in TREES for name in path.parts}
    outside |= {
        n.attr
        for n in ast.walk(ast.parse((TESTS / "saved_answers.py").read_text("utf-8")))
        if isinstance(n, ast.Attribute)
    }
    exports = (node for path in ("api.py", "terms/__init__.py") for node in ast.walk(TREES[SOURCE / path]))
    private -= set(dir(namedtuple("Empty", "")))
    return private | (assigned | classes) - outside - {n.value for n in exports if isinstance(n, ast.Constant)}


NAMES, usual_code = chosen_names(), SourceFileLoader.get_code


def renamed_code(loader, module):
    if (tree := TREES.get(Path(loader.path))) is None:
        return usual_code(loader, module)
    for node in ast.walk(tree):
        if (slot := SLOTS.get(type(node))) and getattr(node, slot) in NAMES:
            setattr(node, slot, f"{getattr(node, slot)}_renamed")
    return compile(tree, loader.path, "exec")


if __name__ == "__main__":
    SourceFileLoader.get_code = renamed_code
    sys.path.append(str(TESTS))
    from saved_answers import assert_answers_as_released, opened

    import nestla

    folder, *files = sys.argv[1:]
    for index, name in enumerate(files):
        assert_answers_as_released(name, released := opened(name))
        load = nestla.load_posterior if isinstance(released, nestla.PosteriorSamples) else nestla.load
        assert_answers_as_released(name, load(Path(folder) / str(index)))
    assert all(type(p.block).__name__.endswith("_renamed") for p in opened("dates.npz")._fit.structure.blocks)
    print(len(NAMES))
