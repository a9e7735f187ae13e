"""The embeddings of every text that an encoder has been given, kept for all caches and runs."""

import sqlite3
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.storage.files import home_folder

_WAIT_SECONDS = 120  # for another process that is writing


class PromptStore:
    """A SQLite file of texts and their embeddings, for one encoder in one precision. Use it in a `with` block."""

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

    def missing(self, texts: Sequence[str]) -> list[str]:
        """The distinct texts that have no embedding here yet, in their order."""
        query = "SELECT 1 FROM prompts WHERE text = ?"
        return [text for text in dict.fromkeys(texts) if not self.db.execute(query, (_key(text),)).fetchone()]

    def add(self, texts: Sequence[str], embeddings: np.ndarray) -> None:
        """Store [texts, width] embeddings. A text that another process has added meanwhile keeps its first one."""
        rows = []
        for text, embedding in zip(texts, embeddings.astype("<f4"), strict=True):
            key = _key(text)
            values = embedding.tobytes()
            rows.append((key, zlib.crc32(key + values), values))
        with self.db:
            self.db.executemany("INSERT OR IGNORE INTO prompts VALUES (?, ?, ?)", rows)

    def get(self, text: str) -> np.ndarray | None:
        """The text's embedding, or None if it has none here."""
        key = _key(text)
        row = self.db.execute("SELECT crc, embedding FROM prompts WHERE text = ?", (key,)).fetchone()
        if not row:
            return None
        checksum, values = row
        if not isinstance(values, bytes) or checksum != zlib.crc32(key + values):
            raise self._unusable(sqlite3.DatabaseError("an embedding fails its checksum"))
        return np.frombuffer(values, "<f4")

    def _unusable(self, error: BaseException) -> PairspaceError:
        return PairspaceError(
            f"The prompts in {self.path} cannot be used: {error}. If that file is damaged, delete it, and they are "
            "embedded again. To keep them elsewhere, set PAIRSPACE_HOME."
        )


def _key(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
