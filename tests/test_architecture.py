import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import nestla

SOURCE = Path(nestla.__file__).parent
# From the bottom up. A package imports only from the layers below its own.
LAYERS = [
    "errors", "arguments", "numerics", "priors", "data", "formula", "parameters", "families", "terms", "model",
    "engines", "storage", "results", "frontend inference", "app sklearn effects", "api config", "__init__ __main__",
]  # fmt: skip
HEIGHTS = {package: height for height, layer in enumerate(LAYERS) for package in layer.split()}
# The same for the parts of a package
INNER_LAYERS = {
    "numerics": ["arrays", "runtime", "calculus linalg", "design marginals"],
    "terms": [
        "contrasts precisions training view", "regression_splines", "variables", "base",
        "custom follow_up parametric prior_covariance structured", "random temporal",
        "absorbed products residuals shared smooths", "series spatial", "spacetime",
    ],
    "engines": ["likelihoods", "laplace", "inla", "mcmc fitting"],
}  # fmt: skip
# All that the engines and results may know of families and terms
INTERFACES = {
    "families.base", "families.curves", "families.links", "terms.base", "terms.precisions.base", "terms.training",
    "terms.view", "terms.parametric.scalars", "terms.residuals.base", "terms.shared.copy", "terms.shared.tagged",
    "terms.follow_up",
}  # fmt: skip
# An import waits for a call only to spare Matplotlib, Spark's workers or the command line's start.
DEFERRED = ("results.plots.", "data.spark.")
STARTERS = ("__init__", "app.cli", "app.options")


def module_name(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


def package_of(module):
    return module.partition(".")[0]


def imports_in(path):
    """Each module of ours that a file imports, and whether it does so at its top level."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)):
        for alias in node.names:
            dotted = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if dotted.startswith("nestla.") and alias.name != "__version__":
                name = dotted.removeprefix("nestla.")
                yield name if name in MODULES else name.rpartition(".")[0], node in tree.body


MODULES = {module_name(path): path for path in SOURCE.rglob("*.py")}
IMPORTS = [(module, *found) for module, path in MODULES.items() for found in imports_in(path)]


def test_a_package_imports_only_from_lower_layers():
    assert set(HEIGHTS) == set(map(package_of, MODULES))
    across = [(a, b) for a, b, _ in IMPORTS if package_of(a) != package_of(b)]
    assert not [(a, b) for a, b in across if HEIGHTS[package_of(b)] >= HEIGHTS[package_of(a)]]


def test_modules_import_in_no_circle():
    needs = {module: {b for a, b, _ in IMPORTS if a == module} for module in MODULES}
    assert set(TopologicalSorter(needs).static_order()) == set(MODULES)


def test_imports_stand_at_the_top_of_their_files():
    waiting = {(a, b) for a, b, is_top in IMPORTS if not is_top and a not in STARTERS and not b.startswith(DEFERRED)}
    assert not waiting


def test_engines_and_results_name_no_family_or_term():
    shared = [(a, b) for a, b, _ in IMPORTS if package_of(a) in ("model", "engines", "results")]
    assert {b for _, b in shared if package_of(b) in ("families", "terms")} <= INTERFACES


@pytest.mark.parametrize("package", INNER_LAYERS)
def test_the_parts_of_a_package_are_layered_too(package):
    heights = {part: height for height, layer in enumerate(INNER_LAYERS[package]) for part in layer.split()}
    inside = [(a, b) for a, b, _ in IMPORTS if a.startswith(f"{package}.") and package_of(b) == package]
    within = {(a.split(".")[1], b.split(".")[1]) for a, b in inside}
    assert not [(a, b) for a, b in within if a != b and heights[b] >= heights[a]]


def test_the_package_and_its_command_line_load_no_compiler():
    program = "import sys, nestla.app.cli; print({'numba', 'pandas', 'numpy'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "set()\n"
    )


def test_a_plain_fit_loads_nothing_that_only_others_need():
    """The kernels are compiled here first, so that the new process only has to load them."""
    fit = "nestla.fit({'x': [i / 30 for i in range(30)], 'y': [i * i % 3 // 2 + i % 2 for i in range(30)]}, 'y ~ s(x)')"
    slow = {
        "nestla.app",
        "numba.np.arraymath",
        *(f"scipy.{own}" for own in ("integrate", "optimize", "spatial", "stats")),
    }
    program = f"import gc, sys, nestla; {fit}; print({slow} & set(sys.modules), gc.isenabled())"
    exec(fit)
    found = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert found.stdout == "set() True\n"


def test_every_public_name_exists():
    assert all(getattr(nestla, name) is getattr(nestla.api, name) for name in nestla.__all__)
    assert nestla.inference.GaussianResult
    assert not hasattr(nestla, "nothing")
