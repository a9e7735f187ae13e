"""Reading a data set in whichever layout it has."""

from pathlib import Path

from pairspace.data.dataset import Dataset
from pairspace.data.standard import read_standard
from pairspace.errors import PairspaceError
from pairspace.files import PathLike


def read_dataset(source: PathLike | Dataset) -> Dataset:
    if isinstance(source, Dataset):
        return source
    path = Path(source).resolve()
    if not path.exists():
        raise PairspaceError(f"There is no data set at {source}. Check the path, or run `pairspace download`.")
    return read_standard(path)
