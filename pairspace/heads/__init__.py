"""The methods, and what a new one is built from."""

from pairspace.heads.base import WORD_SETTINGS, Batch, ByBenchmark, Head, Task, WordOptions
from pairspace.heads.layers import MlpOptions
from pairspace.heads.pairs import PairHead, PromptHead, SeenPairs, Words
from pairspace.heads.registry import HEADS, find_head
from pairspace.options import option

__all__ = [
    "HEADS",
    "WORD_SETTINGS",
    "Batch",
    "ByBenchmark",
    "Head",
    "MlpOptions",
    "PairHead",
    "PromptHead",
    "SeenPairs",
    "Task",
    "WordOptions",
    "Words",
    "find_head",
    "option",
]
