"""Our readers on mutated files: each gives a result or a PairspaceError, and nothing else."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from pairspace import PairspaceError
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import Vocabulary, read_dataset
from pairspace.data.benchmarks import read_pair_lists
from pairspace.data.download import member_names, unpack
from pairspace.data.partial import hide_labels
from pairspace.entail import read_claims
from pairspace.extract.images import load_pixels
from pairspace.feasibility import read_feasibility
from pairspace.report import evaluate_file
from pairspace.storage.torch_files import load_torch
from pairspace.train.config import read_settings
from pairspace.words.names import plain_vocabulary
from pairspace.words.vectors import read_vectors
from tests.helpers import toy_data

pytestmark = pytest.mark.slow

ROWS = [("image", "state", "object", "split"), ("a.jpg", "cut", "apple", "train"), ("b.jpg", "wet", "dog", "test")]
SCORES = {"apple": {"cut": 0.5, "wet": -1e-3}, "dog": {"cut": np.float32(0.1), "wet": 2}}
VECTORS = b"2 3\ncut 0.1 0.2 -3\napple 1e-2 5 6\n"
PIECES = [
    b'"',
    b",",
    b"\n",
    b"\r",
    b"\0",
    b"\xff\xfe",
    b"-",
    b"1e999",
    b"nan",
    b"9" * 30,
    b"[",
    b"{",
    b"\t",
    b" ",
    b"=",
]
TOY = toy_data(images=20)[0]


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def workbook(buffer):
    import openpyxl

    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    book.save(buffer)


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/b.txt", VECTORS)


def tarred(buffer):
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        (member := tarfile.TarInfo("a/b.txt")).size = len(VECTORS)
        archive.addfile(member, io.BytesIO(VECTORS))


def scored(buffer):
    scores = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.savez(buffer, scores=scores, states=[0, 1], objects=[0, 0], seen=np.eye(2, dtype=bool))


def old_torch(buffer):
    torch.save({"files": ["a.jpg"], "features": torch.eye(3)[1:].T}, buffer, _use_new_zipfile_serialization=False)


def table(path):
    return read_dataset(path, split=False)


def vectors(path):
    return read_vectors(path, {"cut", "apple"})


def archive(path):
    unpack(path, dict.fromkeys(member_names(path), path.with_name("member")))


def photo(format_):
    sample = written(lambda buffer: Image.radial_gradient("L").resize((9, 7)).save(buffer, format_))
    return sample, lambda path: load_pixels(path, Preprocessing(8, 8, draft=True))


READERS = {
    "photos.csv": ("\n".join(map(",".join, ROWS)).encode(), table),
    "photos.jsonl": ("\n".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) for row in ROWS[1:]).encode(), table),
    "photos.xlsx": (written(workbook), table),
    "photos.csv.gz": (gzip.compress("\n".join(map(",".join, ROWS)).encode(), mtime=0), table),
    "photos.parquet": (written(pd.DataFrame(ROWS[1:], columns=ROWS[0]).to_parquet), table),
    "features.t7": (written(lambda buffer: torch.save({"files": np.array(["a"]), "x": np.eye(2)}, buffer)), load_torch),
    "scores.csv": (b"state,object,score\ncut,apple,0.5\nwet,dog,-1e-3\n", read_feasibility),
    "scores.npy": (written(lambda buffer: np.save(buffer, SCORES)), read_feasibility),
    "partial.pkl": (pickle.dumps([0, 1] * 6), lambda path: hide_labels(TOY, str(path))),
    "old.t7": (written(old_torch), load_torch),
    "aliases.csv": (b"name,alias\ncut,sliced\n", lambda path: plain_vocabulary(Vocabulary(("cut",), ("dog",)), path)),
    "pairs.txt": (b"cut apple\nwet dog\n", lambda path: read_pair_lists([path] * 3)),
    "vectors.txt": (VECTORS, vectors),
    "vectors.txt.gz": (gzip.compress(VECTORS, mtime=0), vectors),
    "vectors.bin": (
        b"2 3\n" + b"".join(word + np.float32([1, 2, 3]).tobytes() for word in (b"cut ", b"apple ")),
        vectors,
    ),
    "sweep.toml": (b'lr = 1e-3\nwidths = [8, 4]\nvectors = "v.txt"\n[grid]\ndepth = [1, 2]\n', read_settings),
    "claims.csv": (
        b'image,split,label,amr\na.jpg,test,e,"(r / ride-01 :ARG0-of (b / boy :quant 2) :mod b)"\n',
        read_claims,
    ),
    "annotations.json": (b'{"a.jpg#1": {"hyp": 2, "z0 cat": 0, "z0 cat :quant 2": 2}}', read_claims),
    "model.npz": (written(scored), evaluate_file),
    "data.zip": (written(zipped), archive),
    "data.tar.gz": (written(tarred), archive),
    **{f"photo.{format_}": photo(format_) for format_ in ("jpeg", "png", "tiff", "avif")},
}


def mutated(sample, rng):
    content = bytearray(sample)
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(content) + 1)
        stop = start + rng.integers(4)
        choices = [rng.bytes(stop - start), PIECES[rng.integers(len(PIECES))], b"", content[start:][:20] * 2]
        content[start : stop if rng.random() < 0.95 else None] = choices[rng.integers(len(choices))]
    return content


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
def test_a_mutated_file_is_read_or_refused(name, tmp_path, rng, how_many):
    (sample, read), path = READERS[name], tmp_path / name
    path.write_bytes(sample)
    read(path)
    refused = 0
    for _ in range(how_many(100, 3000)):
        path.write_bytes(mutated(sample, rng))
        try:
            read(path)
        except PairspaceError:
            refused += 1
    assert refused  # so the mutations do reach the reader
