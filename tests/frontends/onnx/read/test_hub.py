"""`hf://`, through the hub's real client, from a mock of the hub on loopback."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from huggingface_hub import constants, file_download
from onnx_models import model_of, node

import narrowcast as nc

FIRST, SECOND = "1" * 40, "2" * 40
REFS = {"main": SECOND, "v1": FIRST, "refs/pr/7": FIRST, "team/old": FIRST}
GATED = "Access to model owner/gated is restricted. You must be authenticated to access it."


def files_of(commit):
    """A model that adds its commit's digit."""
    weight = np.full(4, int(commit[0]), np.float32)
    proto = model_of([node("Add", "x w", "y")], {"x": ("float32", [4])}, weights={"w": weight})
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "parts/w.data")
    proto.graph.initializer[0].ClearField("raw_data")
    return {"onnx/m.onnx": proto.SerializeToString(), "onnx/parts/w.data": weight.tobytes()}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, repository, _, revision, path = self.path.split("/", 5)
        commit = self.server.refs.get(unquote(revision), revision)
        if repository == "gated":
            return self.refuse(401, "GatedRepo", GATED)
        if commit not in (FIRST, SECOND):
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        if (contents := files_of(commit).get(path)) is None:
            return self.refuse(404, "EntryNotFound", "Entry not found")
        digest = hashlib.sha256(contents).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": digest, "Content-Length": len(contents)}
        self.answer(200, headers | {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": "/unused"})
        return contents

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")
        self.server.refs["main"] = self.server.next_main

    def refuse(self, status, code, message):
        self.answer(status, {"X-Error-Code": code, "X-Error-Message": message})

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.refs, server.next_main = dict(REFS), SECOND
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value, raising=False)
        yield server
        server.shutdown()


def added(source):
    return nc.onnx.load(source)({"x": np.zeros(4)})["y"].tolist()[0]


def snapshot(cache, name):
    return cache / "models--owner--name/snapshots" / SECOND / name


@pytest.fixture(params=["own blobs", "shared blobs", "no links"])
def layout(request, hub, tmp_path, monkeypatch):
    """Where the client really puts a file."""
    if request.param == "no links":
        monkeypatch.setattr(file_download, "are_symlinks_supported", lambda *_, **__: False)
        return snapshot(tmp_path, "")
    if request.param == "own blobs":
        return tmp_path / "models--owner--name/blobs"
    if not hasattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS"):
        pytest.skip("this client has no shared store")
    by_hash = {hashlib.sha256(x).hexdigest(): x for x in files_of(SECOND).values()}

    def transfer(*, incomplete_path, xet_file_data, **_):
        """The store takes only what came by Xet, whose servers the mock does not play."""
        incomplete_path.write_bytes(by_hash[xet_file_data.file_hash])

    monkeypatch.setattr(file_download, "xet_get", transfer)
    monkeypatch.setattr(file_download, "is_xet_available", lambda: True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", False)
    return tmp_path / "blobs"


def test_external_data_in_every_layout(layout, tmp_path, monkeypatch):
    assert added("hf://owner/name/onnx/m.onnx") == 2
    assert snapshot(tmp_path, "onnx/parts/w.data").resolve().is_relative_to(layout)
    assert added(snapshot(tmp_path, "onnx/m.onnx")) == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert added("hf://owner/name/onnx/m.onnx") == 2


@pytest.mark.parametrize("revision", ["v1", FIRST, "refs/pr/7", "refs%2Fpr%2F7", "team%2Fold"])
def test_a_revision(hub, revision):
    assert added(f"hf://owner/name@{revision}/onnx/m.onnx") == 1


def test_the_data_is_from_the_commit_of_the_graph(hub):
    hub.next_main = FIRST
    assert added("hf://models/owner/name/onnx/m.onnx") == 2


@pytest.mark.parametrize(
    ("address", "reason"),
    [
        ("owner/gated/onnx/m.onnx", GATED),
        ("owner/name@v9/onnx/m.onnx", "Invalid rev id: v9"),
        ("owner/name/m.onnx", "m.onnx from owner/name: .*Entry Not Found"),
        ("owner/name", "expected hf://owner/repository/path"),
        ("owner/name@v1", "expected hf://owner/repository/path"),
        ("owner/name@/onnx/m.onnx", "expected hf://owner/repository/path"),
    ],
)
def test_a_refusal_has_its_reason_on_one_line(hub, address, reason):
    with pytest.raises(nc.Error, match=rf"^.*{reason}.*$"):
        nc.onnx.load(f"hf://{address}")


@pytest.mark.parametrize("elsewhere", ["w", "blobs/w"])
def test_a_blob_that_leads_out_of_the_cache_is_refused(hub, tmp_path, elsewhere):
    """A folder of that name is the shared store only if the client has marked it."""
    added("hf://owner/name/onnx/m.onnx")
    blob = Path(os.path.realpath(snapshot(tmp_path, "onnx/parts/w.data")))
    (tmp_path / "blobs").mkdir()
    blob.symlink_to(blob.rename(tmp_path / elsewhere))
    with pytest.raises(nc.Error, match="in the model's folder"):
        nc.onnx.load(snapshot(tmp_path, "onnx/m.onnx"))
