"""Picks the replica for a request, so that prompts that start alike share one prefix cache."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from jkv.errors import Overloaded
from jkv.v1 import inference_pb2 as pb

if TYPE_CHECKING:
    from jkv.client.replicas import Replica

T = TypeVar("T")

# Prompts that agree this far go to one replica. A shorter shared prefix costs little to compute twice.
_PREFIX_CHARACTERS, _PREFIX_TOKENS = 256, 64
# A request avoids its usual replica when that one's load exceeds _IMBALANCE times the mean, plus _SLACK.
_IMBALANCE, _SLACK = 1.25, 8


def routing_key(prompt: pb.Prompt) -> bytes:
    """The start of the prompt."""
    if prompt.HasField("token_ids"):
        return repr(prompt.token_ids.ids[:_PREFIX_TOKENS]).encode()
    text = prompt.text or "".join(turn.content[:_PREFIX_CHARACTERS] for turn in prompt.chat.messages)
    return text[:_PREFIX_CHARACTERS].encode()


def choose(up: Sequence["Replica"], prefix: bytes) -> "Replica":
    """The prefix's usual replica, or the least loaded if that one is too busy.

    Rendezvous hashing finds the usual one, so few prefixes move when a replica comes or goes.
    """
    home = max(up, key=lambda replica: hashlib.blake2b(replica.address.encode() + prefix).digest())
    if home.load <= _IMBALANCE * sum(replica.load for replica in up) / len(up) + _SLACK:
        return home
    return min(up, key=lambda replica: replica.load)


async def send_with_overflow(
    up: list["Replica"], prefix: bytes, send: Callable[["Replica"], Awaitable[T]]
) -> T:
    """Sends to the chosen replica. If its queue is full, tries the others until one accepts."""
    while True:
        replica = choose(up, prefix)
        try:
            return await send(replica)
        except Overloaded:
            if not (up := [each for each in up if each.info and each is not replica]):
                raise
