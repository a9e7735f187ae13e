"""Running a user's own Python file, so that it can add heads."""

import sys
import traceback
from collections.abc import Container
from pathlib import Path
from types import ModuleType

from pairspace.errors import PairspaceError, first_line

PLUGINS: dict[str, Path] = {}  # by the name of the module


def load_plugin(file: Path) -> None:
    """Modules beside the file can be imported, but shadow nothing."""
    file, module = file.resolve(), ModuleType(f"pairspace_plugin_{file.stem.replace('.', '_')}")
    module.__file__, sys.modules[module.__name__], PLUGINS[module.__name__] = str(file), module, file
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except Exception as error:  # someone's code can raise anything
        problem = blame(error, PLUGINS) or f"{first_line(error)}."
        raise PairspaceError(f"The plugin {file} could not be imported. {problem}") from error


def blame(error: BaseException, modules: Container[str]) -> str | None:
    """The error with the lines of these modules that led to it, if any did."""
    frames = [each for each in traceback.walk_tb(error.__traceback__) if each[0].f_globals.get("__name__") in modules]
    lines = [f"\n  {at.filename}, line {at.lineno}: {at.line}" for at in traceback.StackSummary.extract(iter(frames))]
    return f"{type(error).__name__}: {first_line(error)}{''.join(lines[-5:])}" if lines else None
