"""Reading torch-saved files, without letting them run code."""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from pairspace.storage.inputs import reading, zip_members
from pairspace.storage.unpickle import REMEDY, DataUnpickler, Pending, stand_ins, unwrapped

_OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # a pickled number, near the start
_ELEMENTS = {  # each storage's dtype, and its bytes
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
}


def load_torch(path: Path) -> Any:
    """Read the tensors and plain data in a torch-saved file.

    The benchmarks' files have the format of torch before 1.6, for which newer torch has no restricted reader.
    """
    with reading(path, remedy=REMEDY), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        is_old = _OLD_MAGIC in file.peek(32)[:32]
        data = _OldFile(file).read() if is_old else _read_zip(path, file)
        return unwrapped(data, {})


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read only the tensors in a torch-saved file, each under the keys that lead to it, joined by dots.

    Whatever else training saved, such as its settings and callbacks, is neither built nor run.
    """
    with reading(path, remedy="Get the file again."), path.open("rb") as file:
        if _OLD_MAGIC in file.peek(32)[:32]:
            data = _Checkpoint(file).read()
        elif members := zip_members(path):
            data = _read_zipped_checkpoint(file, next(iter(members)).partition("/")[0])
        else:
            raise ValueError("torch.save did not write it, or it is cut short")
        return dict(_named_tensors(data, "", set()))


def _read_zipped_checkpoint(file: IO[bytes], folder: str) -> Any:
    """Since torch 1.6, a file is a zip archive of one folder, with the pickle and a member for each storage."""
    with zipfile.ZipFile(file) as archive:
        checkpoint = _Checkpoint(io.BytesIO(archive.read(f"{folder}/data.pkl")))
        data = checkpoint.load()
        for key, storage in checkpoint.storages.items():
            storage.content.extend(archive.read(f"{folder}/data/{key}"))
    return data


def _named_tensors(data: Any, name: str, visited: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(data, _Tensor):
        yield name.removeprefix("."), data.built()
    elif isinstance(data, dict | list | tuple) and id(data) not in visited:  # parts may be shared, or hold themselves
        visited.add(id(data))
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            if isinstance(key, str | int):
                yield from _named_tensors(value, f"{name}.{key}", visited)


def _read_zip(path: Path, file: IO[bytes]) -> Any:
    import torch

    zip_members(path)  # refuses an archive that unpacks to too much
    try:
        with torch.serialization.safe_globals([(make, name) for name, make in stand_ins().items()]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # torch's own message advises loading it unsafely
        called = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(f"it would call {called[1]}, which is refused" if called else "it is damaged") from error


class _Storage(NamedTuple):
    dtype: str
    element_bytes: int
    length: int
    content: bytearray


class _Tensor(Pending):
    def __init__(self, storage: _Storage, offset: int, shape: tuple[int], strides: tuple[int], *_: object) -> None:
        self.storage = storage
        self.layout = (shape, strides, offset)

    def built(self) -> Any:
        import torch

        content = self.storage.content
        dtype = getattr(torch, self.storage.dtype)
        flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return flat.as_strided(*self.layout)  # which refuses to reach outside `flat`


class _OldFile(DataUnpickler):
    """A reader for the format of torch before 1.6.

    It has three pickles of a header, one of the data and one of storage keys; then each storage's length and bytes.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.file = file
        self.storages: dict[str, _Storage] = {}

    def read(self) -> Any:
        for _ in range(3):
            DataUnpickler(self.file).load()
        data = self.load()
        keys = DataUnpickler(self.file).load()
        if sorted(keys) != sorted(self.storages):
            raise pickle.UnpicklingError("its tensors and their storages do not match")
        for key in keys:
            self._fill(self.storages[key])
        return data

    def _fill(self, storage: _Storage) -> None:
        """Read a storage's bytes in blocks, so that a damaged length takes no more memory than the file has."""
        stated_length = int.from_bytes(self.file.read(8), "little")
        size = storage.length * storage.element_bytes
        while len(storage.content) < size:
            block = self.file.read(min(size - len(storage.content), 1 << 24))
            if not block:
                break
            storage.content.extend(block)
        if stated_length != storage.length or len(storage.content) != size:
            raise pickle.UnpicklingError("it is cut short or damaged")

    def find_class(self, module: str, name: str) -> Any:
        """Allow tensors too. Each function is made anew, so that the pickle cannot alter ours."""
        if module in ("torch", "torch.cuda") and name in _ELEMENTS:
            return name
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments)
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> _Storage:
        _, kind, key, _, count, view = reference
        if view is not None:
            raise pickle.UnpicklingError("it holds a view of a storage, as torch wrote before 0.4")
        return self.storages.setdefault(key, _Storage(*_ELEMENTS[kind], count, bytearray()))


class _Checkpoint(_OldFile):
    """A reader that puts a placeholder where a file would call anything but a tensor's constructor."""

    def find_class(self, module: str, name: str) -> Any:
        class Placeholder(dict):
            """It keeps the items that it is given, since a subclass of dict may hold the weights."""

            __hash__ = object.__hash__  # type: ignore[assignment]

            def __init__(self, *_: object, **__: object) -> None:
                pass

            __setstate__ = __call__ = extend = append = __init__

        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):  # a tensor with attributes
            return lambda rebuild, _kind, arguments, _attributes: rebuild(*arguments)
        if module.partition(".")[0] in ("torch", "collections"):
            with suppress(pickle.UnpicklingError):
                return super().find_class(module, name)
        return Placeholder

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the old format stores a module's class with its source code
            return reference[1]
        _, kind, key, location, count, *view = reference  # only the old format has views
        if kind not in _ELEMENTS:  # such as quantised numbers, which fit no network
            kind = "ByteStorage"
        return super().persistent_load((_, kind, key, location, count, view[0] if view else None))
