"""Runs the `jkv` command in this process, as `python -m jkv` would."""

import contextlib
import io
import logging
import runpy
import sys
from unittest import mock


def run_jkv(*arguments):
    """The exit status and the standard output."""
    logger, out = logging.getLogger("jkv"), io.StringIO()
    level = logger.level
    try:
        with mock.patch.object(sys, "argv", ["jkv", *map(str, arguments)]), contextlib.redirect_stdout(out):
            runpy.run_module("jkv", run_name="__main__")
    except SystemExit as ending:
        return ending.code, out.getvalue()
    finally:
        logger.setLevel(level)
    raise AssertionError("the command gave no exit status")
