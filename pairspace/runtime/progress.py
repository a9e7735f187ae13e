"""Progress bars on stderr. The environment variable TQDM_DISABLE=1 hides them."""

import sys
from typing import Any

from tqdm import tqdm

from pairspace.runtime.launch import current_launch


def progress(label: str, total: int | None, unit: str, done: int = 0) -> tqdm:
    """A bar with the rate and the time left. It updates seldom when stderr is a log file."""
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
        delay=1,
        dynamic_ncols=True,
    )
