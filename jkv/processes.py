"""Starts and binds jkv's child processes."""

import ctypes
import os
import signal
import subprocess
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_module(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Runs a module in a fresh interpreter that imports from where this one does. `options` go to Popen."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return subprocess.Popen([sys.executable, "-P", "-u", "-m", module, *arguments], env=env, **options)


def end_with_parent() -> None:
    """On Linux, the kernel then kills this process when its parent ends, even if it is stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
