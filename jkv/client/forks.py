"""Notices that this process was forked after gRPC was used, which gRPC does not survive."""

import functools
import os

from jkv.errors import InvalidConfig


@functools.cache
def _grpc_process() -> int:
    """The id of the process that made the first call. A fork leaves gRPC's threads behind in it."""
    return os.getpid()


def forked() -> bool:
    return _grpc_process() != os.getpid()


def refuse_if_forked() -> None:
    if forked():
        raise InvalidConfig(
            "this process was forked after a client was used, and gRPC does not survive that; "
            'fork before the first call, or start processes with multiprocessing\'s "spawn"'
        )
