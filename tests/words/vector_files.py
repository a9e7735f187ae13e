"""A few word vectors, and their bytes in each format of file."""

import gzip

import numpy as np

WORDS = ["faux", "leather", "wet", "boots", "mid_calf", "bell_pepper", "bell", "dog", "crème", "other"]
VECTORS = dict(zip(WORDS, np.random.default_rng(0).normal(size=(len(WORDS), 6)).round(4), strict=True))


def as_text(vectors, header=True, prefix="", end="\n"):
    lines = [f"{prefix}{word} {' '.join(map(str, vector))}{end}" for word, vector in vectors.items()]
    return (f"{len(vectors)} {len(next(iter(vectors.values())))}{end}" * header + "".join(lines)).encode()


def as_binary(vectors, end=b"\n"):
    entries = (word.encode() + b" " + np.asarray(vector, "<f4").tobytes() + end for word, vector in vectors.items())
    return f"{len(vectors)} {len(next(iter(vectors.values())))}\n".encode() + b"".join(entries)


FORMATS = {
    "glove": lambda vectors: as_text(vectors, header=False),
    "fasttext": lambda vectors: as_text(vectors, end=" \n"),
    "windows": lambda vectors: b"\xef\xbb\xbf" + as_text(vectors, end="\r\n").replace(b" ", b"\t"),
    "numberbatch": lambda vectors: gzip.compress(as_text(vectors)),
    "multilingual": lambda vectors: as_text(
        {"/c/de/wet": 0 * next(iter(vectors.values())) + 1} | {f"/c/en/{w}": v for w, v in vectors.items()}
    ),
    "binary": as_binary,
    "binary.gz": lambda vectors: gzip.compress(as_binary(vectors, end=b"")),
}
