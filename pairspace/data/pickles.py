"""Reading the pickles that this field passes around, without letting them run code."""

import pickle
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, first_line


class Pending(ABC):
    """Stands in for an array while a pickle is read, so that the pickle never handles the real one."""

    @abstractmethod
    def built(self) -> Any: ...


class _Dtype:
    """NumPy trusts a pickle's word on layouts and pointers, and a damaged one can crash it. So it is shown none."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufUO]\d+", code):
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
        return unwrapped(self.values.item()) if self.values.shape == () else self.values


def _from_data(data: Any, kind: _Dtype, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    flat = np.fromiter(data, object) if kind.dtype.hasobject else np.frombuffer(data, kind.dtype)
    return flat.reshape(shape, order=order)


_NUMPY: dict[str, Any] = {
    "dtype": _Dtype,
    "ndarray": _Array,
    "_reconstruct": _Array,
    "_frombuffer": _from_data,
    "scalar": lambda kind, data: _from_data(data, kind, ()).item(),
}


class DataUnpickler(pickle._Unpickler):
    """Builds containers, numbers, text and NumPy arrays, and nothing else.

    Its base is the unpickler written in Python. The one in C fills gigabytes for one damaged index of its memo.
    """

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in _NUMPY:
            return lambda *arguments: _NUMPY[name](*arguments)  # a new function, so that the pickle cannot alter ours
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it would call {module}.{name}, which is refused")


def load_pickle(path: Path) -> Any:
    """The plain data in a pickle or in a `.npy` file, which may itself hold a pickle."""
    with path.open("rb") as file:
        try:
            if file.peek(6).startswith(np.lib.format.MAGIC_PREFIX):
                old_header = np.lib.format.read_magic(file) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if old_header else np.lib.format.read_array_header_2_0
                if not read(file)[2].hasobject:
                    return np.load(path, mmap_mode="r", allow_pickle=False)
            data = unwrapped(DataUnpickler(file).load())
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise unreadable(path, first_line(error)) from error
    return data


def unwrapped(data: Any) -> Any:
    if isinstance(data, Pending):
        return data.built()
    if isinstance(data, dict):
        return {key: unwrapped(value) for key, value in data.items()}
    return type(data)(map(unwrapped, data)) if isinstance(data, list | tuple) else data


def unreadable(path: Path, reason: str) -> PairspaceError:
    return PairspaceError(
        f"{path} cannot be read: {reason}. Get the file again, or save it with plain lists, dicts and arrays."
    )
