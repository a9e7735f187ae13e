"""The one exception that stands for a problem the user can mend, and help in wording it."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import SupportsInt, TypeVar

T = TypeVar("T")


class PairspaceError(ValueError):
    """Bad input or a damaged file. The message names the cause and the remedy."""


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put `where` in front of the message of any PairspaceError."""
    try:
        yield
    except PairspaceError as error:
        raise PairspaceError(f"{where}: {error}") from error


def some(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """List the first few items, and say how many were left out."""
    names = [str(item) for item in items]
    shown = names[:limit]
    if len(names) > limit:
        shown.append(f"and {len(names) - limit:,} more")
    return separator.join(shown)


def counted(count: SupportsInt, noun: str) -> str:
    """A number with its noun, as in "1 photo" and "1,200 photos"."""
    return f"{int(count):,} {noun}{'' if int(count) == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """Cut a library's error short enough to quote."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return f"{line[:200]}…" if len(line) > 200 else line


def look_up(choices: Mapping[str, T], name: str, what: str) -> T:
    """Return `choices[name]`, or raise an error that lists the choices."""
    if name in choices:
        return choices[name]
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise PairspaceError(f"There is no {what} {name!r}.{hint} Choose from: {some(choices, 40)}.")
