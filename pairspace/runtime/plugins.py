"""Running a user's own Python file, so that it can add heads."""

import sys
import traceback
from collections.abc import Container
from pathlib import Path
from types import ModuleType

from pairspace.errors import PairspaceError, first_line

PLUGINS: dict[str, Path] = {}  # by the name of the module


def load_plugin(file: Path) -> None:
    """Run a file as a module. The modules beside it can be imported, but shadow nothing."""
    name = f"pairspace_plugin_{file.stem.replace('.', '_')}"
    file = file.resolve()
    module = ModuleType(name)
    module.__file__ = str(file)
    sys.modules[name] = module
    PLUGINS[name] = file
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except Exception as error:  # someone's code can raise anything
        problem = blame(error, PLUGINS) or f"{first_line(error)}."
        raise PairspaceError(f"The plugin {file} could not be imported. {problem}") from error


def blame(error: BaseException, modules: Container[str]) -> str | None:
    """Describe the error with the lines of these modules that led to it, or return None if none did."""
    frames = [
        (frame, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in modules
    ]
    calls = traceback.StackSummary.extract(iter(frames))
    if not calls:
        return None
    lines = [f"\n  {call.filename}, line {call.lineno}: {call.line}" for call in calls[-5:]]
    return f"{type(error).__name__}: {first_line(error)}{''.join(lines)}"
