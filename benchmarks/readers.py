"""Reading users' files at ten times the usual size, and refusing those past a limit. All the files are synthetic."""

import bz2
import gzip
import io
import multiprocessing
import resource
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.harness import Bench, Job, number
from pairspace import PairspaceError
from pairspace.data import read_dataset
from pairspace.extract.images import open_rgb
from pairspace.feasibility import read_feasibility
from pairspace.words.vectors import read_vectors

_ROWS, _WORDS, _PHOTOS, _CAP = 30_000, 400_000, 5_000, 500 * 2**20
_TABLES = {  # how pandas writes and reads each
    "csv": (partial(pd.DataFrame.to_csv, index=False), pd.read_csv),
    "csv.gz": (partial(pd.DataFrame.to_csv, index=False), pd.read_csv),
    "jsonl": (partial(pd.DataFrame.to_json, orient="records", lines=True), partial(pd.read_json, lines=True)),
    "parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "xlsx": (partial(pd.DataFrame.to_excel, index=False), pd.read_excel),
}
Maker = Callable[[Path, int], tuple[Job, Job]]  # writes a multiple of the usual size; gives our read and a bare one


class _OnTheProcessor(Bench):
    def seconds(self, job: Job) -> float:
        start = time.process_time()
        job()
        return time.process_time() - start


def tenfold(bench: Bench) -> None:
    """A bare read only parses, and sees that each photo exists or pivots the scores. Times are the processor's."""
    bench = _OnTheProcessor(bench.device, bench.repeats, bench.scratch)
    for photo in range(_PHOTOS):
        (bench.scratch / f"{photo}.jpg").touch()
    makers: dict[str, Maker] = {f"{_rows(it):,} photos, .{it}": partial(_photo_table, it) for it in _TABLES}
    makers[f"{_ROWS:,} feasibility scores, .csv"] = _scores
    makers[f"{_WORDS:,} word vectors of 50 numbers, .txt.gz"] = _vectors
    makers["A JPEG of 12 megapixels, decoded in full"] = _photo
    print("\n### Reading files\n\n| Usual size | s | Memory | Ten times: s | Memory | Growth | Times a bare read |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, make in makers.items():
        usual = bench.race({"ours": make(bench.scratch, 1)[0]})["ours"]
        ours, bare = bench.race(dict(zip(("ours", "bare"), make(bench.scratch, 10), strict=True))).values()
        figures = number(usual.median), usual.memory, number(ours.median), ours.memory
        ratios = f"{ours.median / usual.median:.1f}× | {ours.median / bare.median:.1f}×"
        print(f"| {name} | {' | '.join(figures)} | {ratios} |", flush=True)


def _rows(ending: str) -> int:
    """UT-Zappos has about 30,000 photos. A workbook is kept by hand, and so is smaller."""
    return 5_000 if ending == "xlsx" else _ROWS


def _photo_table(ending: str, folder: Path, times: int) -> tuple[Job, Job]:
    rows, path, (write, read) = range(_rows(ending) * times), folder / f"photos.{ending}", _TABLES[ending]
    cells = [(f"{row % _PHOTOS}.jpg", f"state {row % 115}", f"object {row % 244}", "train") for row in rows]
    write(pd.DataFrame(cells, columns=["image", "state", "object", "split"]), path)
    return partial(read_dataset, path, split=False), lambda: all((folder / it).is_file() for it in read(path)["image"])


def _scores(folder: Path, times: int) -> tuple[Job, Job]:
    rows = (f"s{row % 200},o{row // 200},{np.sin(row):.6f}\n" for row in range(_ROWS * times))
    (path := folder / "scores.csv").write_text("state,object,score\n" + "".join(rows))
    return partial(read_feasibility, path), lambda: pd.read_csv(path).pivot(index="state", columns="object").to_numpy()


def _vectors(folder: Path, times: int) -> tuple[Job, Job]:
    values = np.random.default_rng(0).normal(size=(10_000, 50))
    lines = "".join(f"word{row} {' '.join(f'{it:.4f}' for it in own)}\n" for row, own in enumerate(values))
    (path := folder / "vectors.txt.gz").write_bytes(gzip.compress(lines.encode()) * (_WORDS * times // len(values)))

    def bare() -> int:
        with gzip.open(path) as file:
            return sum(1 for _ in file)

    return partial(read_vectors, path, {"word7"}), bare


def _photo(folder: Path, times: int) -> tuple[Job, Job]:
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8))
    noise.resize((round(4000 * times**0.5), round(3000 * times**0.5))).save(path := folder / "photo.jpg")
    return partial(open_rgb, path), lambda: Image.open(path).load()


def refusals(bench: Bench) -> None:
    """Each file in a process of its own, which may take 500 MB more than its imports did. Times are the processor's."""
    random = np.random.default_rng(0).bytes
    files = {
        "A gzip of 10 GB of one letter": ("t.csv.gz", gzip.compress(b"a" * 10**7) * 1000),
        "A bzip2 of 10 GB of one letter": ("t.csv.bz2", bz2.compress(b"a" * 10**7) * 1000),
        "A gzip of 3 GB that is not repetitive enough to be implausible": (
            "t.csv.gz",
            gzip.compress(b"".join(random(50).hex().encode() + b"a" * 9900 for _ in range(1000))) * 300,
        ),
        "A gzip of a billion empty lines": ("t.csv.gz", gzip.compress(b"\n" * 10**7) * 100),
        "The same, after one word vector": ("v.gz", gzip.compress(b"a 1 2\n") + gzip.compress(b"\n" * 10**7) * 100),
        "A gzip of 240 million commas": ("t.csv.gz", gzip.compress(b"," * 10**7) * 24),
        "A workbook that unpacks to 300 MB of spaces": ("t.xlsx", _workbook(b" " * 3 * 10**8)),
        "A workbook with E1:XFD1048576 merged": (
            "t.xlsx",
            _workbook(b'<mergeCells><mergeCell ref="E1:XFD1048576"/></mergeCells>'),
        ),
        "A PNG of 900 megapixels": (
            "photo.png",
            _written(partial(Image.new("1", (30_000, 30_000)).save, format="PNG")),
        ),
    }
    print("\n### Files made to cost much\n\n| | File, kB | s | Outcome |\n|---|--:|--:|---|")
    for title, (name, content) in files.items():
        (bench.scratch / name).write_bytes(content)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, outcome = process.submit(_read_under_a_cap, bench.scratch / name).result()
        print(f"| {title} | {len(content) / 1000:,.0f} | {seconds:.2f} | {outcome} |", flush=True)


def _written(write: Callable[[io.BytesIO], object]) -> bytes:
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def _workbook(after_the_cells: bytes) -> bytes:
    table = pd.DataFrame([("1.jpg", "dry", "cup")], columns=["image", "state", "object"])

    def write(buffer: io.BytesIO) -> None:
        plain = zipfile.ZipFile(io.BytesIO(_written(table.to_excel)))
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as book:
            for name in plain.namelist():
                book.writestr(name, plain.read(name).replace(b"</sheetData>", b"</sheetData>" + after_the_cells))

    return _written(write)


def _read_under_a_cap(path: Path) -> tuple[float, str]:
    cap = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024 + _CAP
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    read = {"t": partial(read_dataset, split=False), "v": partial(read_vectors, wanted={"a"}), "p": open_rgb}
    start, outcome = time.process_time(), "read"
    try:
        read[path.name[0]](path)
    except PairspaceError as error:
        outcome = str(error).replace(str(path), "It").split(". ")[0]
    return time.process_time() - start, outcome
