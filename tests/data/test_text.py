import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest
from xopen import xopen

from pairspace import PairspaceError
from pairspace.data.tables import read_table
from pairspace.data.text import read_text
from pairspace.storage.inputs import LIMITS

WESTERN = "dry NA pâle Größe é à ñandú œuf 13°C µm €5 Ærø ÉTÉ ½ ™ a+AGE-b".split()  # noqa: SIM905
OTHERS = "काला केला 担黑 쉭적 Зари 👩‍🎨 ℃ น้ำ".split()  # noqa: SIM905
TEXT = "image,state,object\n1.jpg,pâle,fig\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_random_tables_come_back_from_each_encoding(tmp_path, caplog, encoding):
    rng = np.random.default_rng(0)
    for _ in range(30):
        words = rng.choice(WESTERN + OTHERS * (encoding != "cp1252"), rng.integers(1, 4))
        text = "name,alias\n" + "\n".join(",".join(rng.choice(words, 2)) for _ in range(rng.choice([1, 3, 100])))
        (tmp_path / "t").write_bytes(text.encode(encoding))
        caplog.clear()
        assert read_text(tmp_path / "t") == text
        assert ("Windows-1252" in caplog.text) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file_counts(tmp_path, encoding):
    (tmp_path / "t").write_bytes(("1.jpg,dry,fig\n" * 100_000 + "café").encode(encoding))
    assert read_text(tmp_path / "t").endswith("\ncafé")


def states_in(path):
    return read_table(path, {"state": ["state"]}, ["state"])["state"].tolist()


@pytest.mark.parametrize("word", ["pâle", "voilà un", "it’s", "13°C", "спелый", "żółty", "新鲜", "ώριμο", "कला", "🍎"])
@pytest.mark.parametrize("stray", [b"\xe9", b"\x92", b"\xff"])
def test_a_stray_byte_in_utf8_garbles_no_label(tmp_path, word, stray):
    (tmp_path / "t").write_bytes(b"note,state\nca" + stray + b"s,dry\n" + f"fine,{word}\n".encode() * 50)
    with pytest.raises(PairspaceError, match=r"row 3: the state is garbled.*stray byte|can't decode byte"):
        states_in(tmp_path / "t")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_western_labels_are_not_taken_for_garbled(tmp_path, encoding):
    words = [*WESTERN, "„groß“", "CAFÉ’S", "«\xa0été\xa0»", "3\xa0×\xa05", "€€€€", "MAÇÃ", "hääyö"]
    (tmp_path / "t").write_bytes("\n".join(["state", *words]).encode(encoding))
    assert states_in(tmp_path / "t") == words


@pytest.mark.parametrize(
    ("word", "encoding"), [("спелый", "cp1251"), ("新鲜苹果", "gbk"), ("熟したりんご", "shift_jis")]
)
def test_another_script_is_not_taken_for_western_text(tmp_path, word, encoding):
    (tmp_path / "t").write_bytes(TEXT.replace("pâle", word).encode(encoding))
    with pytest.raises(PairspaceError, match=r"Save it .* UTF-8"):
        states_in(tmp_path / "t")


def zipped(content, *others):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("t.csv", "__MACOSX/._t.csv", *others):
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zipped, bytes])
def test_compression_is_told_by_content_and_a_cut_file_is_refused(tmp_path, pack):
    path, content = tmp_path / "t.csv.gz", pack(TEXT.encode("utf-16"))
    path.write_bytes(content)
    assert read_text(path) == TEXT
    path.write_bytes(content[:-5])
    with pytest.raises(PairspaceError, match=r"t\.csv\.gz is"):
        read_text(path)


def test_zstandard(tmp_path):
    with xopen(tmp_path / "t.zst", "wb", threads=0) as file:
        file.write(TEXT.encode())
    assert read_text(tmp_path / "t.zst") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [(zipped(b"a", "b.csv"), "not of one file"), (b"a,b\n\0", "not text"), (b"a,\x81", "not text")],
)
def test_what_is_not_one_text_is_named(tmp_path, content, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(PairspaceError, match=message):
        read_text(tmp_path / "t")


@pytest.mark.parametrize(("limit", "content"), [("cells", b"a;b,c;d;e"), ("rows", b"a\rb\rc\r")])
def test_a_text_is_measured_before_it_is_held(tmp_path, monkeypatch, limit, content):
    (tmp_path / "t").write_bytes(gzip.compress(content))
    monkeypatch.setitem(LIMITS, limit, 2)
    with pytest.raises(PairspaceError, match=f"at least 3 {limit}, and the limit is 2"):
        read_text(tmp_path / "t")
