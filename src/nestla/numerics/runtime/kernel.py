"""The one decorator that compiles a kernel, and the cache of compiled code behind it."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from nestla import __version__
from nestla.numerics.runtime.signals import postponed

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    # Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
    "fastmath": {"reassoc", "contract"},
    # Kernels allocate nothing, so their slices need no reference counts.
    "_nrt": False,
    "no_cfunc_wrapper": True,
}


@functools.cache
def _source_digest() -> str:
    """Return a digest of every file that holds compiled code."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))
    compiled = (text for text in sources if b"numba" in text or b"runtime.kernel" in text)
    return hashlib.sha256(b"".join(compiled)).hexdigest()


class _KeyedFiles:
    """Stores each key with its code, because two processes can give one numbered cache file to different code."""

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, code: Any) -> None:
        self._files.save(key, (key, code))

    def load(self, key: Any) -> Any:
        stored_key, code = self._files.load(key) or (None, None)
        return code if stored_key == key else None


class _Cache(FunctionCache):
    """Numba's cache, extended to notice changes in called functions and never to raise an error."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _KeyedFiles(self._cache_file)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return super()._index_key(sig, codegen), __version__, _source_digest()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # Numba's own method first imports all that its compiler can translate, which compiled code does not need.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception:  # a damaged file can raise anything while it is unpickled
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """Override `NUMBA_DISABLE_JIT` for our own kernels, whose vector and BLAS instructions exist only when compiled."""
    with global_compiler_lock:
        config: Any = numba.config
        is_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
        try:
            yield
        finally:
            config.DISABLE_JIT = is_disabled


@_jit_enabled()
def kernel(function: Function) -> Function:
    """Compile plain loops over arrays that the caller has allocated and checked."""
    compiled: Any = numba.njit(**_OPTIONS)(function)
    # The compiler calls back into Python from C, where a KeyboardInterrupt would be printed and lost.
    compiled.compile = postponed(fatal=False)(_jit_enabled()(compiled.compile))
    with suppress(RuntimeError):  # raised when no directory is writable
        compiled._cache = _Cache(function)
    return cast(Function, compiled)


@_jit_enabled()
def inlined(function: Function) -> Function:
    """Compile a part of a kernel. It is inlined, so constant arguments unroll its loops."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


@_jit_enabled()
def inlined_in_order(function: Function) -> Function:
    """Compile a part of a kernel whose sums must not be reordered, since it relies on how they round."""
    options = _OPTIONS | {"fastmath": {"contract"}}
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **options)(function))
