import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.storage.fetch import fetch

OLD, NEW = (np.random.default_rng(seed).bytes(1000) for seed in (0, 1))
DATE = "Mon, 05 Jan 2026 10:00:00 GMT"


@pytest.fixture
def get(server, tmp_path):
    def get(*faults):
        server.files.setdefault("/f", OLD)
        server.faults = list(faults)
        content = fetch(f"{server.url}/f", tmp_path / "f", "").read_bytes()
        assert [path.name for path in tmp_path.iterdir()] == ["f"]
        return content

    return get


def test_a_later_command_resumes(get, server):
    with pytest.raises(PairspaceError, match="HTTP 404"):
        get("cut", 404)
    assert get() == OLD
    assert server.requests[-1][1] == "bytes=500-"


@pytest.mark.parametrize("names", [{}, {"ETag": None}, {"ETag": 'W/"1"'}, {"ETag": None, "Last-Modified": DATE}])
def test_a_file_that_changed_on_the_server_is_not_spliced(get, server, names):
    def cut_and_change(_):
        server.files["/f"] = NEW
        return {"body": OLD[:500], **names}

    assert get(cut_and_change) == NEW


@pytest.mark.parametrize(
    "reply",
    [
        {"body": NEW[500:], "ETag": '"another"'},  # from a server that ignores If-Range
        {"body": OLD[400:900], "Content-Range": "bytes 400-899/1000"},
        {"body": OLD[500:700], "Content-Range": "bytes 500-699/1000", "Content-Length": 200},
        {"body": OLD[500:700], "Content-Length": None},
        {"body": b"", "status": 416, "Content-Length": 0},
    ],
)
def test_a_reply_that_does_not_complete_the_file_is_not_taken_for_the_rest(get, reply):
    assert get("cut", lambda _: reply) == OLD


def test_a_chunked_reply_that_is_cut_is_not_taken_for_whole(get):
    cut = {"body": b"1f4\r\n" + OLD[:500] + b"\r\n", "Content-Length": None, "Transfer-Encoding": "chunked"}
    assert get(lambda _: cut) == OLD


def test_a_server_that_names_no_version_is_resumed_where_it_agrees_with_the_part(get, server):
    assert get(lambda _: {"body": OLD[:500], "ETag": None}, lambda _: {"ETag": None}) == OLD
    assert [asked for _, asked in server.requests] == [None, "bytes=250-"]


@pytest.mark.parametrize(("part", "requests"), [(OLD[:600], 1), (NEW[:600], 2)], ids=["same", "other"])
def test_so_is_a_part_with_no_tag(get, server, tmp_path, part, requests):
    (tmp_path / "f.part").write_bytes(part)
    assert get() == OLD
    assert [asked for _, asked in server.requests] == ["bytes=300-", None][:requests]


def test_a_download_that_gets_further_each_time_is_not_given_up(get):
    assert get(*["cut"] * 8) == OLD


def test_one_that_starts_again_each_time_is(get, server):
    server.ranges = False
    with pytest.raises(PairspaceError, match="could not be downloaded"):
        get(*["cut"] * 8)


def test_a_pause_that_the_server_asks_for_is_kept(get, monkeypatch):
    def busy(seconds):
        return lambda _: {"status": 429, "Retry-After": seconds}

    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    with pytest.raises(PairspaceError, match="Try again in 60 minutes"):
        get(busy(3600))
    assert get(busy(20), busy("soon")) == OLD and pauses == [20, 0]
