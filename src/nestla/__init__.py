"""Bayesian additive and mixed models on one sparse engine.

Each name is imported when it is first used, so that `import nestla` loads no compiler and a fit no more than it needs.
"""

import gc
import re
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from nestla.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name == "__all__" or not name.startswith("_"):
        if find_spec(f"{__name__}.{name}"):
            return _imported(f"{__name__}.{name}")
        home = _imported(_homes().get(name, f"{__name__}.api"))
        if hasattr(home, name):
            return globals().setdefault(name, getattr(home, name))
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]


@cache
def _homes() -> dict[str, str]:
    """Return the module from which `api` imports each name. It is empty if nestla was installed without its source."""
    spec: Any = find_spec(f"{__name__}.api")
    imports = re.findall(r"^from (\S+) import (\([^)]*|.*)", spec.loader.get_source(spec.name) or "", re.MULTILINE)
    return {name: module for module, names in imports for name in re.findall(r"\w+", names)}


def _imported(module: str) -> ModuleType:
    """Import a module with the garbage collector paused, which would only search the new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if was_enabled:
            gc.enable()
