"""Picks the server for a call: that of its group if it has one, and otherwise that of its prompt's start."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from jkv.errors import Overloaded
from jkv.frontend.routing import PREFIX_CHARACTERS, choose, prefix_key
from jkv.v1 import inference_pb2 as pb

if TYPE_CHECKING:
    from jkv.client.replicas import Replica

T = TypeVar("T")


class Group:
    """Requests that their sender knows to share a prefix, however far into the prompt that prefix ends.

    The first goes to the least loaded replica, and the others follow it for as long as that one takes them.
    """

    def __init__(self) -> None:
        self._home: Replica | None = None

    def choose(self, up: Sequence["Replica"]) -> "Replica":
        self._home = min(up, key=lambda replica: (replica is not self._home, replica.load))
        return self._home

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Makes the calls in the block part of the group."""
        token = _group.set(self)
        try:
            yield
        finally:
            _group.reset(token)


# Not an argument, because calls reach the client through `generate`, whose signature is public.
_group: ContextVar[Group | None] = ContextVar("group", default=None)


def routing_key(prompt: pb.Prompt) -> bytes:
    """The start of the prompt."""
    if prompt.HasField("token_ids"):
        return prefix_key(prompt.token_ids.ids)
    text = prompt.text or "".join(turn.content[:PREFIX_CHARACTERS] for turn in prompt.chat.messages)
    return prefix_key(text)


async def send_with_overflow(
    up: list["Replica"], prefix: bytes, send: Callable[["Replica"], Awaitable[T]]
) -> T:
    """Sends to the chosen replica. If its queue is full, tries the others until one accepts."""
    group = _group.get()
    while True:
        replica = group.choose(up) if group else choose(up, prefix)
        try:
            return await send(replica)
        except Overloaded:
            if not (up := [each for each in up if each.info and each is not replica]):
                raise
