"""Downloads, by the real hub client in a process of its own, from a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jkv.models.checkpoint import Checkpoint
from jkv.models.loading import read_params
from jkv.models.saving import save_checkpoint
from tests import tiny

COMMIT = "c" * 40
OPEN = """
import json, sys
from jkv.errors import ModelError
from jkv.models.checkpoint import Checkpoint

def attempt(name):
    try:
        checkpoint = Checkpoint.open(name.removeprefix("config:"), weights=not name.startswith("config:"))
    except ModelError as error:
        return str(error)
    files = sorted(f.name for f in checkpoint.folder.iterdir())
    return {"fingerprint": checkpoint.fingerprint(), "files": files}

print(json.dumps({name: attempt(name) for name in sys.argv[1:]}))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        status, error, body = self.find(self.path.partition("?")[0].strip("/").split("/"))
        self.send_response(status)
        headers = {
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha256(body).hexdigest(),
            "Content-Length": len(body),
        }
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def find(self, parts):
        root = self.server.root
        match parts:
            case ["api", "models", "owner", repo, "tree", _]:
                files = [
                    {"type": "file", "path": f.name, "size": 1, "oid": "0"} for f in (root / repo).iterdir()
                ]
                return 200, None, json.dumps(files).encode()
            case ["owner", "gated", *_]:
                return 401, "GatedRepo", b""
            case ["owner", repo, "resolve", revision, name] if (root / repo).is_dir():
                if revision not in ("main", COMMIT):
                    return 404, "RevisionNotFound", b""
                file = root / repo / name
                return (200, None, file.read_bytes()) if file.exists() else (404, "EntryNotFound", b"")
        return 404, "RepoNotFound", b""

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    single = Checkpoint.open(tiny.write_model(root / "single"))
    params = {spec.name: array for spec, array in read_params(single)}
    save_checkpoint(root / "sharded", single.config, params, text_files=single.folder, shard_bytes=200_000)
    (root / "single/modeling.py").write_text("raise SystemExit")
    (tiny.write_model(root / "pickled") / "model.safetensors").rename(root / "pickled/pytorch_model.bin")
    (tiny.write_model(root / "unsupported") / "config.json").write_text('{"model_type": "mamba"}')
    tiny.write_model(root / "planned")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.paths = root, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def run(*names, **variables):
            env = {k: v for k, v in os.environ.items() if not k.upper().startswith(("HF_", "HUGGING"))}
            env |= {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(root / "home"),
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "no_proxy": "127.0.0.1",
            }
            command = [sys.executable, "-c", OPEN, *names]
            done = subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout), done.stderr

        repos = ("single", "sharded", "pickled", "unsupported", "gated", "absent", "planned@v2")
        server.run = run
        server.first, server.stderr = run(
            *(f"owner/{r}" for r in repos), "config:owner/planned", TQDM_POSITION="-1"
        )
        yield server
        server.shutdown()


@pytest.mark.parametrize("repo", ["single", "sharded"])
def test_a_download_brings_weights_and_tokenizer_but_no_code(hub, repo):
    result = hub.first[f"owner/{repo}"]
    assert result["fingerprint"] == Checkpoint.open(hub.root / repo).fingerprint()
    assert set(result["files"]) == {file.name for file in (hub.root / repo).iterdir()} - {"modeling.py"}
    assert "model.safetensors:" in hub.stderr and "100%" in hub.stderr


@pytest.mark.parametrize(
    ("repo", "words"),
    [
        ("pickled", ["only pickle weights", "save_pretrained"]),
        ("unsupported", ["mamba", "llama"]),
        ("gated", ["is gated", "HF_TOKEN"]),
        ("absent", ["nor a model on the hub", "spelling"]),
        ("planned@v2", ["no revision 'v2'"]),
    ],
)
def test_a_refusal_gives_the_cause_and_the_fix(hub, repo, words):
    assert all(word in hub.first[f"owner/{repo}"] for word in words), hub.first


def test_weights_that_will_not_be_used_are_not_fetched(hub):
    assert "config.json" in hub.first["config:owner/planned"]["files"]
    unused = [path for path in hub.paths if "/planned/" in path or "/unsupported/" in path]
    assert not [path for path in unused if "safetensors" in path]
    assert not [path for path in hub.paths if path.endswith(".bin")]


def test_a_cached_model_needs_no_network(hub):
    before = len(hub.paths)
    again, _ = hub.run("owner/single", f"owner/sharded@{COMMIT}", "config:owner/planned")
    assert list(again.values()) == [
        hub.first[n] for n in ("owner/single", "owner/sharded", "config:owner/planned")
    ]
    assert len(hub.paths) == before


def test_with_no_network_a_missing_or_partial_model_is_explained(hub):
    results, _ = hub.run("owner/other", "owner/planned", "config:llama-3-8", HF_HUB_OFFLINE="1")
    assert all("hub cannot be reached" in message for message in results.values()), results
    assert "llama-3-8b" in results["config:llama-3-8"]
