"""Where jkv keeps what it has compiled."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "jkv"
