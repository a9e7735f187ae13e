"""How this package compiles its Numba kernels."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile a function on first use, and keep the result on disk where a folder is writable.

    Kernels release the GIL and run on our own threads: Numba's `parallel=True` would change torch's
    thread count and kill forked children. `fastmath` stays off, since it breaks tests for NaN.
    """
    return _compile(function)


def lean_kernel(function: F) -> F:
    """Compile a kernel that allocates nothing. Its views need no reference counts, which threads would fight over."""
    return _compile(function, _nrt=False)


def inlined(function: F) -> F:
    """Compile a piece of a kernel into its caller, so that loops around it still vectorise."""
    return cast(F, numba.njit(inline="always")(function))


def _compile(function: F, **options: bool) -> F:
    try:
        return cast(F, numba.njit(nogil=True, cache=True, **options)(function))
    except RuntimeError:  # Numba found no folder for its cache
        return cast(F, numba.njit(nogil=True, **options)(function))
