"""Reading torch-saved files, without letting them run code."""

import pickle
import re
import warnings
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
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> _Storage:
        _, kind, key, _, count, view = reference
        if view is not None:
            raise pickle.UnpicklingError("it holds a view of a storage, as torch wrote before 0.4")
        return self.storages.setdefault(key, _Storage(*_ELEMENTS[kind], count, bytearray()))
