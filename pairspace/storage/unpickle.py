"""Reading the pickles that this field passes around, without letting them run code."""

import pickle
import posixpath
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.storage.inputs import reading, zip_members

REMEDY = "Get the file again, or save it with plain lists, dicts and arrays."


class Pending(ABC):
    """A stand-in for an array while a pickle is read, so that the pickle never handles the real one."""

    @abstractmethod
    def built(self) -> Any: ...


class _Dtype:
    """A stand-in for a dtype. NumPy's own trusts a pickle on layouts and pointers, so a damaged one can crash it."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufUSO]\d+", code):
            raise pickle.UnpicklingError("it holds an array of neither numbers nor text")
        self.dtype = np.dtype("O" if code.startswith("O") else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(Pending):
    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, by_column, data = state[-4:]
        self.values = _from_data(data, dtype, shape, "F" if by_column else "C")

    def built(self) -> Any:
        return self.values.item() if self.values.shape == () else self.values


def _from_data(data: Any, kind: _Dtype, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    flat = np.fromiter(data, object) if kind.dtype.hasobject else np.frombuffer(data, kind.dtype)
    return flat.reshape(shape, order=order)


def stand_ins() -> dict[str, Any]:
    """What a pickle gets for each name that it may call. They are made anew, so that it cannot alter ours."""

    class Array(_Array):
        pass

    class Dtype(_Dtype):
        pass

    class Record(dict):
        pass

    def scalar(kind: _Dtype, data: Any) -> Any:
        return _from_data(data, kind, ()).item() if data else ""

    def from_buffer(*arguments: Any) -> np.ndarray:
        return _from_data(*arguments)

    def path(*parts: str) -> str:
        return posixpath.join("", *parts)

    def encode(text: str = "", _encoding: str = "") -> bytes:
        return text.encode("latin-1")

    allowed: dict[str, Any] = {}
    for core in ("numpy.core", "numpy._core"):
        allowed[f"{core}.multiarray._reconstruct"] = Array
        allowed[f"{core}.multiarray.scalar"] = scalar
        allowed[f"{core}.numeric._frombuffer"] = from_buffer
    for module in ("pathlib", "pathlib._local"):
        allowed[f"{module}.PosixPath"] = path
        allowed[f"{module}.WindowsPath"] = path
    return allowed | {
        "numpy.ndarray": Array,
        "numpy.dtype": Dtype,
        "collections.OrderedDict": Record,
        "argparse.Namespace": Record,
        "_codecs.encode": encode,
        "builtins.bytes": encode,
        "__builtin__.bytes": encode,
    }


class DataUnpickler(pickle._Unpickler):
    """An unpickler that builds containers, numbers, text and NumPy arrays, and nothing else.

    Its base is the unpickler written in Python. The one in C fills gigabytes for one damaged index of its memo.
    """

    def find_class(self, module: str, name: str) -> Any:
        if stand_in := stand_ins().get(f"{module}.{name}"):
            return stand_in
        raise pickle.UnpicklingError(f"it would call {module}.{name}, which is refused")


def load_pickle(path: Path) -> Any:
    """Read the plain data in a pickle or in a `.npy` file, which may itself hold a pickle."""
    with reading(path, remedy=REMEDY), path.open("rb") as file:
        return _load(file, path)


def load_npz(path: Path, names: Iterable[str]) -> dict[str, Any]:
    """Read those of the named arrays that an `.npz` file has."""
    with reading(path, remedy=REMEDY), zipfile.ZipFile(path) as archive:
        members = zip_members(path)
        return {name: _load(archive.open(f"{name}.npy")) for name in names if f"{name}.npy" in members}


def _load(file: Any, mapped: Path | None = None) -> Any:
    """Read an open pickle or `.npy` file. Given the file's path as `mapped`, a plain array is mapped into memory."""
    if file.peek(6).startswith(np.lib.format.MAGIC_PREFIX):
        if np.lib.format.read_magic(file) == (1, 0):
            _, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            _, _, dtype = np.lib.format.read_array_header_2_0(file)
        if not dtype.hasobject:  # else a pickle follows the header
            file.seek(0)
            return np.load(mapped or file, "r" if mapped else None, allow_pickle=False)
    return unwrapped(DataUnpickler(file).load(), {})


def unwrapped(data: Any, done: dict[int, Any]) -> Any:
    """Replace each stand-in within `data` by its array.

    `done` holds the parts met before, since a few lists that share their parts can stand for billions.
    """
    if isinstance(data, Pending | dict | list | tuple) and id(data) not in done:
        if isinstance(data, dict):
            done[id(data)] = {key: unwrapped(value, done) for key, value in data.items()}
        elif isinstance(data, Pending):
            done[id(data)] = unwrapped(data.built(), done)
        else:
            done[id(data)] = type(data)(unwrapped(item, done) for item in data)
    return done.get(id(data), data)
