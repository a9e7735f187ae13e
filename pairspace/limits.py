"""The largest inputs that are taken. Each is far above real use, and is checked before the work that it guards."""

from pairspace.errors import PairspaceError

LIMITS = {
    "states": 100_000,
    "objects": 100_000,
    "pairs": 100_000_000,
    "pixels": 150_000_000,  # of a photo
    "bytes of text": 2_000_000_000,  # in a table or a list, unpacked
    "cells": 50_000_000,  # in the used range of a spreadsheet
}


def require_within(limit: str, count: int, subject: object, remedy: str) -> None:
    if count > LIMITS[limit]:
        raise PairspaceError(f"{subject} has {count:,} {limit}, and the limit is {LIMITS[limit]:,}. {remedy}")
