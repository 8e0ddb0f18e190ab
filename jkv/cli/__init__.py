"""The `jkv` command.

Each command is a module with one typed function, `run`, whose docstring is its help and which may return an
exit status. Only the module of the command in use is imported.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from jkv.errors import Error

if TYPE_CHECKING:
    import cyclopts

COMMANDS = {
    "generate": ("generate", "Stream the answer to one prompt."),
    "chat": ("chat", "Talk with a model in the terminal."),
    "serve": ("serve", "Serve a model over gRPC and HTTP."),
    "batch": ("batch", "Answer every row of a table or a JSONL file, resuming if interrupted."),
    "check": ("check", "Check and time the kernels and the engine on this device."),
    "plan": ("plan", "Work out a model's memory and speed limits on a device."),
    "bench": ("bench", "Measure throughput and latency."),
    "bench kernels": ("bench_kernels", "Check and time the kernels on this device."),
    "convert": ("convert", "Convert a checkpoint to fewer KV heads, or to a latent cache."),
    "uptrain": ("uptrain", "Train a converted checkpoint."),
    "eval": ("eval", "Measure perplexity, divergence from a reference and recall."),
}


def build_app(argv: Sequence[str]) -> "cyclopts.App":
    """The parser for this command line. Commands that it does not name are listed but not loaded."""
    import cyclopts

    app = cyclopts.App(
        name="jkv",
        help="An LLM inference engine in JAX, built around the KV cache.",
        version=_version,
        help_format="plaintext",
        result_action="return_value",
    )
    named = [name for name in COMMANDS if name.split() == list(argv[: len(name.split())])]
    for rank, (name, (module, summary)) in enumerate(COMMANDS.items()):
        *parents, last = name.split()
        command = cyclopts.App(name=last, help=summary, sort_key=rank, version_flags=[])
        if name in named[-1:]:
            from jkv.cli.flags import with_flags

            loaded = import_module(f"jkv.cli.{module}")
            command.default(with_flags(loaded.run, getattr(loaded, "LOG_LEVEL", "warning")))
            command.help = None
        (app[parents[0]] if parents else app).command(command)
    return app


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("jkv")
    except metadata.PackageNotFoundError:
        return "unknown (jkv is not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 2 for bad input, 1 for any other failure and 130 after Ctrl-C."""
    from cyclopts import CycloptsError

    argv = sys.argv[1:] if argv is None else list(argv)
    try:
        status = build_app(argv)(argv, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Without this, Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, CycloptsError, OSError) as error:
        print("jkv: error:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, ValueError | CycloptsError) else 1
    return status or 0
