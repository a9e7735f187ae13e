import os

os.environ["TQDM_DISABLE"] = "1"

import http.server
import threading
import zlib

import pytest
import torch

from pairspace.data.synthetic import draw_shapes
from pairspace.storage import fetch
from tests.helpers import toy_cache, write_backbone, write_vectors


def pytest_addoption(parser):
    parser.addoption("--all-faults", action="store_true", help="Run the whole fault harness, not its quick subset.")
    parser.addoption("--fault-seed", type=int, default=0, help="Decides the moments, bits and mutations of faults.")


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """So that no test reads or leaves prompts in the user's folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PAIRSPACE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return toy_cache(tmp_path_factory.mktemp("toy") / "toy.zarr")


@pytest.fixture(scope="session")
def vectors(cache):
    return write_vectors(cache.path.parent / "vectors.txt", cache.dataset.vocabulary)


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    """The default backbone, or where no download is allowed its architecture with random weights."""
    from pairspace.backbones.load import load_backbone

    if os.environ.get("HF_HUB_OFFLINE") == "1":
        file = tmp_path_factory.mktemp("resnet") / "random.safetensors"
        return load_backbone(*write_backbone(file, "resnet18", zero_init_last=False).values())
    return load_backbone()


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback. Each of `faults` spoils one request: a status, "cut" or "html".

    A fault may also be a function from the reply, a dict of its status, body and headers, to the changes to it.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.requests.append((self.path, self.headers["Range"]))
            fault = httpd.faults.pop(0) if httpd.faults else None
            if isinstance(fault, int) or self.path not in httpd.files:
                self.send_error(fault or 404)
                return
            whole = b"<!DOCTYPE html><p>Moved" if fault == "html" else httpd.files[self.path]
            tag = f'"{zlib.crc32(whole)}"'
            resumes = httpd.ranges and self.headers["Range"] and self.headers.get("If-Range", tag) == tag
            start = int(self.headers["Range"][6:-1]) if resumes else 0
            body = whole[start:]
            reply = {"status": 206 if start else 200, "ETag": tag, "Content-Length": len(body)}
            reply["Content-Range"] = f"bytes {start}-{len(whole) - 1}/{len(whole)}" if start else None
            reply["body"] = body[: len(body) // 2] if fault == "cut" else body
            reply |= fault(reply) if callable(fault) else {}
            self.send_response(reply.pop("status"))
            body = reply.pop("body")
            for name, value in reply.items():
                if value is not None:
                    self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    httpd = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    httpd.files, httpd.faults, httpd.requests, httpd.ranges = {}, [], [], True
    httpd.url = f"http://127.0.0.1:{httpd.server_port}"
    monkeypatch.setattr(fetch, "PAUSES", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    yield httpd
    httpd.shutdown()
    httpd.server_close()


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """540 synthetic photos, which make three chunks."""
    root = tmp_path_factory.mktemp("drawn")
    draw_shapes(root, train_per_pair=24, held_out_per_pair=3)
    return root


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("weights") / "tiny.safetensors", zero_init_last=False)


@pytest.fixture(scope="session")
def drawn_cache(drawn, tiny_backbone, tmp_path_factory):
    from pairspace.extract import extract

    return extract(drawn, tmp_path_factory.mktemp("drawn_cache") / "cache", size=32, device="cpu", **tiny_backbone)
