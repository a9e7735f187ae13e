"""The embeddings of every text that an encoder has been given, kept for all caches and runs."""

import sqlite3
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.storage.files import home_folder

_WAIT_SECONDS = 120  # for another process that is writing


class KeptPrompts:
    """A context manager, over a file for each encoder and precision."""

    def __init__(self, encoder: str) -> None:
        self.path = home_folder() / "prompts" / f"{encoder}.sqlite"

    def __enter__(self) -> Self:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.db = sqlite3.connect(self.path, _WAIT_SECONDS)
            self.db.execute("CREATE TABLE IF NOT EXISTS prompts (text BLOB PRIMARY KEY, crc INTEGER, embedding BLOB)")
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(error) from error
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.db.close()
        if isinstance(error, sqlite3.Error):
            raise self._unusable(error) from error

    def lacking(self, texts: Sequence[str]) -> list[str]:
        query = "SELECT 1 FROM prompts WHERE text = ?"
        return [text for text in dict.fromkeys(texts) if not self.db.execute(query, (_key(text),)).fetchone()]

    def add(self, texts: Sequence[str], embeddings: np.ndarray) -> None:
        rows = zip(map(_key, texts), map(np.ndarray.tobytes, embeddings.astype("<f4")), strict=True)
        with self.db:
            self.db.executemany(
                "INSERT OR IGNORE INTO prompts VALUES (?, ?, ?)",
                ((key, zlib.crc32(key + values), values) for key, values in rows),
            )

    def get(self, text: str) -> np.ndarray | None:
        key = _key(text)
        found = self.db.execute("SELECT crc, embedding FROM prompts WHERE text = ?", (key,)).fetchone()
        if not found:
            return None
        if not isinstance(found[1], bytes) or found[0] != zlib.crc32(key + found[1]):
            raise self._unusable(sqlite3.DatabaseError("an embedding fails its checksum"))
        return np.frombuffer(found[1], "<f4")

    def _unusable(self, error: BaseException) -> PairspaceError:
        return PairspaceError(
            f"The prompts in {self.path} cannot be used: {error}. If that file is damaged, delete it, and they are "
            "embedded again. To keep them elsewhere, set PAIRSPACE_HOME."
        )


def _key(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
