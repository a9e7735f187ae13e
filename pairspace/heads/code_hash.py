"""Telling whether a user's own head is still the code that trained a run."""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_RECORDED_APART = ("Options", "reads", "title")  # a run holds its options' values


def code_hash(head: type) -> str | None:
    """Such as `cpython-311 9f86…`, or None for a built-in head, which is kept true to its stored runs.

    It is of the bytecode of the class, and of the user's functions, classes and constants that it uses.
    So it needs no source file, and comments and the rest of a script do not count.
    """
    packages = {_package(base.__module__) for base in head.__mro__[:-1]} - {"pairspace", "torch", "abc", "typing"}
    if not packages:
        return None
    parts = "\n".join(_describe(head, packages, set()))
    return f"{sys.implementation.cache_tag} {hashlib.sha256(parts.encode(errors='replace')).hexdigest()}"


def has_changed(recorded: str | None, head: type) -> bool | None:
    """Whether the head's code differs from the recorded hash. None if another Python, with other bytecode, made it."""
    now = code_hash(head)
    if recorded and now and recorded.split()[0] != now.split()[0]:
        return None
    return recorded != now


def _describe(value: Any, packages: set[str], visited: set[int]) -> Iterator[str]:
    """The parts of a value that are hashed. What is neither code nor a constant, such as a list, is left out."""
    if isinstance(value, FunctionType | staticmethod | classmethod):
        value = inspect.unwrap(value)  # type: ignore[arg-type]
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, tuple | frozenset):
        for item in value if isinstance(value, tuple) else sorted(value, key=repr):
            yield from _describe(item, packages, visited)
    elif isinstance(value, property):
        yield from _describe(value.fget, packages, visited)
    elif isinstance(value, CodeType):
        yield f"{value.co_code.hex()} {value.co_names}"
        yield from _describe(value.co_consts, packages, visited)
    elif isinstance(value, type | FunctionType) and not _is_users(value.__module__, packages):
        yield value.__name__
    elif isinstance(value, type | FunctionType) and id(value) not in visited:
        visited.add(id(value))
        for name, part in _members(value) if isinstance(value, type) else _uses(value, packages):
            yield name
            yield from _describe(part, packages, visited)


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    yield "bases", cls.__bases__
    for name, member in sorted(vars(cls).items()):
        if name in _RECORDED_APART:
            continue
        is_code = callable(member) or isinstance(member, property | classmethod)
        is_constant = not name.startswith("_") and isinstance(member, (*_PLAIN, tuple))
        if is_code or is_constant:
            yield name, member


def _uses(function: FunctionType, packages: set[str]) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    constants = tuple(None if constant == function.__doc__ else constant for constant in code.co_consts)
    yield "code", code.replace(co_consts=constants)
    yield "defaults", (function.__defaults__, *(function.__kwdefaults__ or {}).values())
    yield "closure", tuple(cell.cell_contents for cell in function.__closure__ or ())
    names = sorted(_names(code))
    spaces = [function.__globals__]  # it grows by each of the user's modules that is met
    for space in spaces:
        for name in filter(space.__contains__, names):
            value = space[name]
            is_users_module = isinstance(value, ModuleType) and _is_users(value.__name__, packages)
            if is_users_module and not any(vars(value) is known for known in spaces):
                spaces.append(vars(value))
            yield name, value


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_users(module: str, packages: set[str]) -> bool:
    """Whether a module is of the head's own package, or is a file that lies among no installed libraries."""
    if _package(module) in packages:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or {"site-packages", "dist-packages"} & set(Path(file).parts):
        return False
    return _package(module) not in {"pairspace", *sys.stdlib_module_names}


def _package(module: str | None) -> str:
    return (module or "builtins").split(".")[0]
