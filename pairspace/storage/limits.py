"""The largest inputs that are taken. Each is far above real use, and is checked before the work that it guards."""

from pathlib import Path

from pairspace.errors import PairspaceError

LIMITS = {
    "states": 100_000,
    "objects": 100_000,
    "pairs": 100_000_000,
    "pixels": 500_000_000,  # of a photo
    "bytes of text": 2_000_000_000,  # in a table or a list, unpacked
    "rows": 20_000_000,  # of a table, a list or a file of word vectors
    "cells": 200_000_000,  # of a table
    "bytes in one entry": 1_000_000,  # of a file of word vectors
    "times its own size when unpacked": 250,  # a compressed file of over a megabyte; a smaller one counts as that
}


def require_within(limit: str, count: int, subject: object, remedy: str = "Check that it is the right file.") -> None:
    if count > LIMITS[limit]:
        raise PairspaceError(f"{subject} has at least {count:,} {limit}, and the limit is {LIMITS[limit]:,}. {remedy}")


def require_plausible(packed: Path, unpacked_bytes: int) -> None:
    require_within("times its own size when unpacked", unpacked_bytes // max(packed.stat().st_size, 10**6), packed)
