"""Fake cores that misbehave, for `serve(load=...)`."""

import threading
from pathlib import Path

from jkv.errors import ModelError
from tests.servers import fake_core, wait_for


def gated(gate, **fake):
    """Warms up until the file `gate` exists, and removes it when closed."""
    core = fake_core(**fake)
    core.warm_up, core.close = lambda: wait_for(Path(gate).exists), Path(gate).unlink
    return core


def hanging(**fake):
    """Never returns from a prompt of "<hang>"."""
    core = fake_core(**fake)
    add = core.add
    core.add = lambda request: threading.Event().wait() if request.prompt == list(b"<hang>") else add(request)
    return core


def broken(**fake):
    raise ModelError("no such model")
