import io
import tarfile
import zipfile
from dataclasses import replace

import pytest

from pairspace import PairspaceError
from pairspace.data import download, read_dataset
from pairspace.data.benchmarks import BENCHMARKS, METADATA, write_standard
from pairspace.data.download import unpack
from tests.helpers import cli, shared

ROWS = [("dry", "cat", "train"), ("wet", "dog", "train"), ("wet", "cat", "val"), ("dry", "dog", "test")]
PHOTO_PATHS = {  # as each real archive lays its photos out
    "ut-zappos": "ut-zap50k-images/Boots/Knee High/L.A.M.B%2E/{number}.jpg",
    "mit-states": "release_dataset/images/{state} {object}/{number}.jpg",
    "cgqa": "cgqa/images/{state}_{object}/{number}.jpg",
}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Put a four-photo edition of a benchmark on the local server."""

    def publish(name, drop_photo=False, **changes):
        rows = [
            {
                "image": f"{s}_{o}/{n}.jpg",
                "attr": s,
                "obj": o,
                "set": split,
                "_image": f"Boots/Knee High/L.A.M.B./{n}.jpg",
            }
            for n, (s, o, split) in enumerate(ROWS)
        ]
        write_standard(tmp_path / "made", [*rows, {"image": "x/absent.jpg", "attr": "NA", "obj": "cat", "set": "NA"}])
        files = (path for path in (tmp_path / "made").rglob("*") if path.is_file())
        split = {
            f"{BENCHMARKS[name].split_folder}/{path.relative_to(tmp_path / 'made')}": path.read_bytes()
            for path in files
        }
        photos = {
            PHOTO_PATHS[name].format(state=s, object=o, number=n): f"photo {n}".encode()
            for n, (s, o, _) in enumerate(ROWS[drop_photo:], int(drop_photo))
        }
        server.files = {
            "/images.zip": zipped(photos | (split if name == "cgqa" else {})),
            "/split.tar.gz": tarred(split),
        }
        urls = {"images_url": f"{server.url}/images.zip"}
        urls["split_url"] = urls["images_url"] if name == "cgqa" else f"{server.url}/split.tar.gz"
        counts = {"shape": (2, 2), "seen_pairs": 2, "images": (2, 1, 1)} | changes
        monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], **urls | counts))

    return publish


def contents(dataset):
    return [(dataset.root / image).read_text() for image in dataset.images]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_is_arranged_and_fetched_once(name, publish, server, tmp_path):
    publish(name)
    assert "2 / 1 / 1 images" in cli("download", name, "--out", tmp_path / "out").stdout
    assert contents(read_dataset(tmp_path / "out")) == [f"photo {n}" for n in range(4)]
    download(name, tmp_path / "out")
    assert len(server.requests) == (1 if name == "cgqa" else 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["made", "out"]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_and_a_busy_server_are_retried(publish, server, tmp_path, ranges):
    publish("cgqa")
    server.faults, server.ranges = ["cut", 503], ranges
    assert contents(download("cgqa", tmp_path / "out"))[3] == "photo 3"
    assert server.requests[-1][1] == f"bytes={len(server.files['/images.zip']) // 2}-"


@pytest.mark.parametrize(("faults", "cause"), [([404], "HTTP 404"), (["html"], "web page"), ([500] * 4, "HTTP 500")])
def test_a_dead_link_points_to_archive(publish, server, tmp_path, faults, cause):
    publish("cgqa")
    server.faults = list(faults)
    message = cli("download", "cgqa", "--out", tmp_path / "out", fails=True).stderr
    assert cause in message
    assert "--archive" in message
    assert len(server.requests) == len(faults)
    assert not (tmp_path / "out").exists()


def test_only_what_the_archives_lack_is_fetched(publish, server, tmp_path):
    publish("mit-states")
    (tmp_path / "renamed.bin").write_bytes(server.files["/images.zip"])
    assert len(download("mit-states", tmp_path / "out", [tmp_path / "renamed.bin"])) == 4
    assert [path for path, _ in server.requests] == ["/split.tar.gz"]
    assert (tmp_path / "renamed.bin").exists()


@pytest.mark.parametrize(
    ("fault", "message"), [({"images": (3, 1, 1)}, "2 train images, not 3"), ({"drop_photo": True}, "dry_cat/0.jpg")]
)
def test_a_wrong_edition_is_refused(publish, tmp_path, fault, message):
    publish("cgqa", **fault)
    with pytest.raises(PairspaceError, match=message):
        download("cgqa", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../../escaped", "{tmp}/escaped", "a/../../../escaped", "..\\escaped"])
def test_archives_cannot_write_outside(publish, tmp_path, pack, name):
    publish("cgqa")
    (tmp_path / "bad").write_bytes(pack({name.format(tmp=tmp_path): b"x"}))
    with pytest.raises(PairspaceError, match="points outside"):
        download("cgqa", tmp_path / "a/b/out", [tmp_path / "bad"])
    assert not list(tmp_path.rglob("*escaped"))


def test_links_and_cut_archives_are_refused(publish, server, tmp_path):
    publish("cgqa")
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        link = tarfile.TarInfo("cgqa/images")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
    (tmp_path / "cut.zip").write_bytes(server.files["/images.zip"][:-40])
    (tmp_path / "cut.tar.gz").write_bytes(server.files["/split.tar.gz"][:-200])
    for name, message in (("link.tar", "is a link"), ("cut.zip", "not a whole"), ("cut.tar.gz", "not a whole")):
        with pytest.raises(PairspaceError, match=message):
            download("cgqa", tmp_path / "out", [tmp_path / name])


def test_a_users_files_in_the_working_folder_stay(publish, server, tmp_path):
    publish("cgqa")
    (work := tmp_path / "out.pairspace-download").mkdir()
    (work / "images.zip").write_bytes(server.files["/images.zip"])
    (work / "notes.txt").write_text("mine")
    for _ in range(2):
        download("cgqa", tmp_path / "out", [work / "images.zip"])
        assert {"images.zip", "notes.txt"} <= {path.name for path in work.iterdir()}


def test_a_folder_of_something_else_is_left_alone(publish, tmp_path):
    publish("cgqa")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/thesis.tex").write_text("mine")
    with pytest.raises(PairspaceError, match="left alone"):
        download("cgqa", tmp_path / "out")
    assert (tmp_path / "out/thesis.tex").read_text() == "mine"


@pytest.mark.parametrize("name", ["ut-zappos", "mit-states"])
def test_the_real_splits_have_the_stated_counts(name, tmp_path):
    benchmark = BENCHMARKS[name]
    with tarfile.open(shared("czsl/compositional_split_natural.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert (tmp_path / benchmark.split_folder / METADATA).exists()
    dataset = read_dataset(tmp_path / benchmark.split_folder)
    assert (dataset.vocabulary.shape, dataset.seen.sum()) == (benchmark.shape, benchmark.seen_pairs)
    assert tuple(len(dataset.rows(split)) for split in ("train", "val", "test")) == benchmark.images


def test_two_members_for_one_photo_are_announced(tmp_path, caplog):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("old/1.png", "new/1.png"):
            archive.writestr(name, name)
    unpack(tmp_path / "a.zip", dict.fromkeys(archive.namelist(), tmp_path / "1.png"))
    assert "several members for 1.png" in caplog.text
