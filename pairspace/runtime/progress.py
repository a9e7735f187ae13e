"""Progress bars on stderr. The environment variable TQDM_DISABLE=1 hides them."""

import sys
from typing import Any

from tqdm import tqdm

from pairspace.runtime.launch import current_launch

SLOW_SECONDS = 30


def progress(label: str, total: int | None, unit: str, done: int = 0, inner: bool = False) -> tqdm:
    """Make a bar with the rate and the time left. It updates seldom when stderr is a log file.

    An `inner` bar is for one unit of another bar's work. It shows only if that is slow, and is then wiped.
    """
    quiet: dict[str, Any] = {"disable": True} if current_launch().rank else {}  # rank 0 speaks for all
    return tqdm(
        **quiet,
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=60,
        smoothing=0.05,
        delay=SLOW_SECONDS if inner else 1,
        leave=not inner,
        dynamic_ncols=True,
    )
