"""`hf:NAME`, against a hub of our own on the loopback interface."""

import hashlib
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import make_task, pretrained, start
from w2v.checkpoints.convert.hugging_face_export import export_hf

OLD, NEW = "a" * 40, "b" * 40
COMMITS = {"main": NEW, "v1": OLD, NEW: NEW, OLD: OLD}
# The library reads its settings once, so one process of its own loads each name that it is sent.
CLIENT = """
import sys, w2v
for line in sys.stdin:
    try:
        print("layers", w2v.load(line.strip()).config.layers, flush=True)
    except w2v.W2VError as error:
        print(error, flush=True)
    print("done", file=sys.stderr, flush=True)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.silent:
            hub.closing.wait()
            return
        parts = self.path.split("?")[0].split("/")
        is_listing = parts[1] == "api"
        revision = ([*parts[6:], "main"] if is_listing else parts[4:])[0]
        if not (commit := COMMITS.get(revision)):
            return self.send_error(404)
        folder = hub.root / commit
        if is_listing:
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            body = json.dumps({"id": "our/model", "sha": commit, "siblings": files}).encode()
        else:
            body = (folder / parts[5]).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.cache = root / "cache"
        self.silent = False
        self.closing = threading.Event()
        self.requests = []
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(root / "home"),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_DOWNLOAD_TIMEOUT": "3",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        self.client = start(
            program=("-c", CLIENT), env=settings, stdin=subprocess.PIPE, forked=True
        )

    def load(self, name):
        """The client's answer. `requests` and `noise` are those of this one load."""
        self.requests.clear()
        print(name, file=self.client.stdin, flush=True)
        self.noise = ""
        while (line := self.client.stderr.readline()) not in ("done\n", ""):
            self.noise += line
        return self.client.stdout.readline().strip() or self.noise


@pytest.fixture(scope="module")
def running_hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for commit, layers in ((OLD, 1), (NEW, 2)):
        task = make_task(
            {"name": "ctc"}, "wav2vec2", layers=layers, norm_first=True, adapter_width=2
        )
        export_hf(pretrained(task), root / commit)
    for language in ("fra", "deu"):
        shutil.copy(
            root / NEW / "model.safetensors", root / NEW / f"adapter.{language}.safetensors"
        )
    with Hub(root) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.client.kill()
        hub.client.communicate()
        hub.closing.set()
        hub.shutdown()


@pytest.fixture
def hub(running_hub):
    running_hub.silent = False
    shutil.rmtree(running_hub.cache, ignore_errors=True)
    return running_hub


def test_a_cached_model_needs_no_network_and_shows_no_bar(hub):
    assert hub.load("hf:our/model") == "layers 2"
    assert hub.requests
    hub.silent = True
    for name in ("hf:our/model", "hf:our/model@main", f"hf:our/model@{NEW}"):
        assert (hub.load(name), hub.requests, hub.noise) == ("layers 2", [], "")


def test_a_revision_pins_a_model(hub):
    assert hub.load("hf:our/model@v1") == hub.load(f"hf:our/model@{OLD}") == "layers 1"
    assert hub.load("hf:our/model") == "layers 2"
    assert hub.load("hf:our/model@v1") == "layers 1"
    assert "Cannot fetch hf:our/model@v9" in hub.load("hf:our/model@v9")
    assert "hf:NAME@REVISION" in hub.load("hf:our/model@")


def test_only_the_language_that_is_named_is_fetched(hub):
    hub.load("hf:our/model")
    assert hub.load("hf:our/model@main:fra") == "layers 2"
    assert [file.name for file in hub.cache.rglob("adapter.*")] == ["adapter.fra.safetensors"]
    assert (hub.load("hf:our/model:fra"), hub.requests) == ("layers 2", [])
    assert "Choose from: deu, fra" in hub.load("hf:our/model:ita")


def test_a_silent_hub_is_an_error(hub):
    hub.silent = True
    assert "Cannot fetch hf:our/model (ReadTimeout" in hub.load("hf:our/model")


@pytest.mark.parametrize("lost", ["model.safetensors", "preprocessor_config.json"])
def test_a_partial_download_is_completed(hub, lost):
    hub.load("hf:our/model")
    (file,) = hub.cache.glob(f"*/snapshots/*/{lost}")
    file.unlink()
    assert hub.load("hf:our/model") == "layers 2"
    assert file.exists()


def test_a_cached_model_without_a_preprocessor_loads_although_the_hub_is_silent(hub):
    hub.load("hf:our/model")
    next(hub.cache.glob("*/snapshots/*/preprocessor_config.json")).unlink()
    hub.silent = True
    assert hub.load("hf:our/model") == "layers 2"
