"""Compiling the evaluator while a command does other work. A user's script gets no process for this."""

import atexit
import subprocess
import sys
from contextlib import suppress

from pairspace.runtime.cores import core_count

owns_process = False
_compiler: subprocess.Popen[bytes] | None = None
_EVALUATE = """
import numpy as np
from pairspace.eval import evaluate
chances = np.eye(2, dtype=np.float32)
evaluate(chances, chances, [0, 1], [0, 0], np.eye(2, dtype=bool)).auc
"""


def compile_ahead() -> None:
    """Have another process fill Numba's cache with the evaluator's kernels. A thread would hold the GIL."""
    global _compiler
    if owns_process and core_count() > 1:
        with suppress(OSError):
            nowhere = subprocess.DEVNULL
            _compiler = subprocess.Popen(
                [sys.executable, "-P", "-c", _EVALUATE], stdin=nowhere, stdout=nowhere, stderr=nowhere
            )
            atexit.register(_compiler.wait)
            atexit.register(_compiler.kill)


def await_compiling() -> None:
    """It is further on than this process would be."""
    if _compiler:
        _compiler.wait()
