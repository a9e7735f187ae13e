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

from pairspace.storage.opening import reading, zip_members

REMEDY = "Get the file again, or save it with plain lists, dicts and arrays."


class Pending(ABC):
    """Stands in for an array while a pickle is read, so that the pickle never handles the real one."""

    @abstractmethod
    def built(self) -> Any: ...


class _Dtype:
    """NumPy trusts a pickle's word on layouts and pointers, and a damaged one can crash it. So it is shown none."""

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
    array, record = type("Array", (_Array,), {}), type("Record", (dict,), {})
    numpy = {
        "multiarray._reconstruct": array,
        "multiarray.scalar": lambda kind, data: _from_data(data, kind, ()).item() if data else "",
        "numeric._frombuffer": lambda *arguments: _from_data(*arguments),
    }
    paths = [f"pathlib{local}.{name}Path" for local in ("", "._local") for name in ("Posix", "Windows")]
    return {
        **{f"numpy.{core}.{name}": make for core in ("core", "_core") for name, make in numpy.items()},
        **{"numpy.ndarray": array, "numpy.dtype": type("Dtype", (_Dtype,), {})},
        **dict.fromkeys(("collections.OrderedDict", "argparse.Namespace"), record),
        **dict.fromkeys(paths, lambda *parts: posixpath.join("", *parts)),
        **dict.fromkeys(
            ("_codecs.encode", "builtins.bytes", "__builtin__.bytes"), lambda text="", _="": text.encode("latin-1")
        ),
    }


class DataUnpickler(pickle._Unpickler):
    """Builds containers, numbers, text and NumPy arrays, and nothing else.

    Its base is the unpickler written in Python. The one in C fills gigabytes for one damaged index of its memo.
    """

    def find_class(self, module: str, name: str) -> Any:
        if stand_in := stand_ins().get(f"{module}.{name}"):
            return stand_in
        raise pickle.UnpicklingError(f"it would call {module}.{name}, which is refused")


def load_pickle(path: Path) -> Any:
    """The plain data in a pickle or in a `.npy` file, which may itself hold a pickle."""
    with reading(path, remedy=REMEDY), path.open("rb") as file:
        return _load(file, path)


def load_npz(path: Path, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named arrays that it has."""
    with reading(path, remedy=REMEDY), zipfile.ZipFile(path) as archive:
        return {name: _load(archive.open(f"{name}.npy")) for name in names if f"{name}.npy" in zip_members(path)}


def _load(file: Any, mapped: Path | None = None) -> Any:
    if file.peek(6).startswith(np.lib.format.MAGIC_PREFIX):
        old_header = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old_header else np.lib.format.read_array_header_2_0
        if not read(file)[2].hasobject:
            file.seek(0)
            return np.load(mapped or file, "r" if mapped else None, allow_pickle=False)
    return unwrapped(DataUnpickler(file).load(), {})


def unwrapped(data: Any, done: dict[int, Any]) -> Any:
    """`done` holds the parts met before: a few lists that share their parts can stand for billions."""
    if isinstance(data, Pending | dict | list | tuple) and id(data) not in done:
        if isinstance(data, dict):
            done[id(data)] = {key: unwrapped(value, done) for key, value in data.items()}
        elif isinstance(data, Pending):
            done[id(data)] = unwrapped(data.built(), done)
        else:
            done[id(data)] = type(data)(unwrapped(each, done) for each in data)
    return done.get(id(data), data)
