"""Several hosts as one engine: host 0 schedules, and the others repeat its device commands."""

import logging
import os
import queue
import secrets
import socket
import threading
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from typing import Any, NoReturn, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from jkv.engine.startup import start
from jkv.errors import InvalidConfig
from jkv.options import EngineOptions
from jkv.runtime.jax_setup import configure_jax

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 30  # jax.distributed ends every process when a host is silent for this long


@dataclass(frozen=True)
class Hosts:
    coordinator: str
    count: int
    index: int

    def join(self) -> str:
        """Starts `jax.distributed`, and returns the name of host 0."""
        host, _, port = self.coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 <= self.index < self.count):
            raise InvalidConfig(
                "several hosts need a coordinator as HOST:PORT and a host index below their count"
            )
        # Hosts compile from different call stacks, and collectives whose locations differ never meet.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)  # nor may a cache bring them
        jax.distributed.initialize(
            self.coordinator,
            self.count,
            self.index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=self.coordinator if host in ("127.0.0.1", "localhost") else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
        return host


class Link:
    """Joins the group. If a host is lost, the process exits: a collective in progress cannot be undone."""

    def __init__(self, hosts: Hosts) -> None:
        host = hosts.join()
        self._leads = hosts.index == 0
        self._closing = False
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._peers = self._accept(host, hosts.count - 1) if self._leads else [self._connect(host)]
        for peer in self._peers:
            with socket.socket(fileno=os.dup(peer.fileno())) as raw:
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._watch, name="jkv-hosts", daemon=True).start()

    def _accept(self, host: str, count: int) -> list[Connection]:
        key, peers = secrets.token_bytes(32), list[Connection]()
        with Listener((host, 0), authkey=key, backlog=count) as listener:
            self._broadcast(key + int(listener.address[1]).to_bytes(4))
            while len(peers) < count:
                try:
                    peers.append(listener.accept())
                except (AuthenticationError, EOFError, ConnectionError):
                    logger.warning("refused a connection that is not from one of the hosts")
        return peers

    def _connect(self, host: str) -> Connection:
        invitation = self._broadcast(bytes(36))
        return Client((host, int.from_bytes(invitation[32:])), authkey=invitation[:32])

    def _broadcast(self, data: bytes) -> bytes:
        words = multihost_utils.broadcast_one_to_all(np.frombuffer(data, np.int32), is_source=self._leads)
        return np.asarray(words, np.int32).tobytes()

    def agree(self, identity: dict[str, Any], num_pages: int) -> int:
        """Checks that every host is about to run the same programs, and returns host 0's pool size."""
        if self._leads:
            self.send(identity, num_pages)
            return num_pages
        theirs, num_pages = self.receive()
        if differing := [name for name in identity if identity[name] != theirs.get(name)]:
            _exit(f"this host differs from host 0 in {', '.join(differing)}")
        return num_pages

    def send(self, *message: Any) -> None:
        try:
            for peer in self._peers:
                peer.send(message)
        except OSError:
            _exit("a host was lost")

    def receive(self) -> Any:
        """The next message from host 0; an empty one says that it has shut down."""
        return self._inbox.get()

    def _watch(self) -> None:
        try:
            while not self._closing:
                for peer in cast(list[Connection], wait(self._peers)):
                    message = peer.recv()
                    self._closing = not message
                    self._inbox.put(message)
        except (EOFError, OSError):
            if not self._closing:
                _exit("a host was lost")

    def close(self) -> None:
        self._closing = True
        if self._leads:
            self.send()
        jax.distributed.shutdown()


def _exit(reason: str) -> NoReturn:
    logger.critical("%s; exiting, so that the group can be restarted", reason)
    os._exit(1)


def follow(model: str, options: EngineOptions, hosts: Hosts) -> None:
    """Runs a host other than host 0, until that one shuts down."""
    configure_jax()
    link = Link(hosts)
    device = start(model, options, link).device
    while message := link.receive():
        device.run(*message)
    device.close()
    link.close()
