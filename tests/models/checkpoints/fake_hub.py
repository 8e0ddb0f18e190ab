"""A stand-in hub on loopback, and the real hub client in a process of its own to ask it."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40

# Each argument is a job: `REPO` opens a model, `config:REPO` opens it without weights, and
# `fetch:REPO:FILE,FILE` asks for files one by one, as jkv 0.1.0 and transformers do.
_CLIENT = """
import contextlib, json, sys, time
import huggingface_hub as hf
from huggingface_hub import constants, errors
from jkv.errors import ModelError
from jkv.models.checkpoints.checkpoint import Checkpoint

time.sleep = lambda seconds: None  # The client waits between retries.
constants.DOWNLOAD_CHUNK_SIZE = 1024  # It resumes from the last whole chunk.

def attempt(job):
    if job.startswith("fetch:"):
        _, repo, names = job.split(":")
        for name in names.split(","):
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                hf.hf_hub_download(repo, name)
        return None
    try:
        checkpoint = Checkpoint.open(job.removeprefix("config:"), weights=not job.startswith("config:"))
    except ModelError as error:
        return str(error)
    files = sorted(f.name for f in checkpoint.folder.iterdir())
    return {"fingerprint": checkpoint.fingerprint(), "files": files}

print(json.dumps({job: attempt(job) for job in sys.argv[1:]}))
"""


class FakeHub(ThreadingHTTPServer):
    """Serves each folder under `root` as the repository `owner/FOLDER`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.coded = False  # A mirror's 404 is plain; the real hub's says what is missing.
        self.refusals = {}  # by a part of the path: (status, error code, message)
        self.cuts = {}  # by the end of the path: how many more downloads stop half way
        self.may_list = threading.Event()  # while it is clear, a request for the list of files hangs
        self.may_list.set()
        self.requests = []  # (method, path, first byte)

    def run(self, home, *jobs, **variables):
        """The result of each job. `requests` and `stderr` then describe this run alone."""
        self.requests.clear()
        env = {k: v for k, v in os.environ.items() if not k.upper().startswith(("HF_", "HUGGING"))}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", _CLIENT, *jobs]
        done = subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        self.stderr = done.stderr
        return json.loads(done.stdout)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self.server.requests.append((self.command, path, start))
        if "/tree/" in path:
            self.server.may_list.wait()
        refusal = next((value for part, value in self.server.refusals.items() if part in path), None)
        body = self.find(path.strip("/").split("/"))
        if not refusal and isinstance(body, str):
            refusal = (404, body if self.server.coded else None, None)
        if refusal:
            status, code, message = refusal
            headers = {"X-Error-Code": code, "X-Error-Message": message, "X-Repo-Commit": code and COMMIT}
            return self.answer(status, headers, b"", 0)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        body = sent = body[start:]
        for end, left in self.server.cuts.items():
            if self.command == "GET" and path.endswith(end) and left:
                self.server.cuts[end] -= 1
                sent = body[: len(body) // 2]
        self.answer(206 if start else 200, headers, sent, len(body))

    do_HEAD = do_GET

    def answer(self, status, headers, body, length):
        self.send_response(status)
        self.send_header("Content-Length", length)
        for name, value in headers.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def find(self, parts):
        """The body, or the hub's code for what is missing."""
        match parts:
            case ["api", "models", "owner", repo, kind, revision]:
                name = None
            case ["owner", repo, "resolve" as kind, revision, name]:
                pass
            case _:
                return "RepoNotFound"
        folder = self.server.root / repo
        if not folder.is_dir():
            return "RepoNotFound"
        if revision not in ("main", COMMIT):
            return "RevisionNotFound"
        if kind == "resolve":
            return (folder / name).read_bytes() if (folder / name).exists() else "EntryNotFound"
        if kind == "revision":
            siblings = [{"rfilename": file.name} for file in folder.iterdir()]
            return json.dumps({"id": f"owner/{repo}", "sha": COMMIT, "siblings": siblings}).encode()
        files = [{"type": "file", "path": f.name, "size": f.stat().st_size} for f in folder.iterdir()]
        return json.dumps([file | {"oid": "0" * 40} for file in files]).encode()

    def log_message(self, *args):
        pass
