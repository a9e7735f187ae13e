"""The methods, and what a new one is built from."""

from pairspace.heads.base import WORD_SETTINGS, Batch, ByBenchmark, Head, Task
from pairspace.heads.pairs import PairHead, SeenPairs, Words
from pairspace.heads.registry import HEADS, find_head

__all__ = [
    "HEADS",
    "WORD_SETTINGS",
    "Batch",
    "ByBenchmark",
    "Head",
    "PairHead",
    "SeenPairs",
    "Task",
    "Words",
    "find_head",
]
