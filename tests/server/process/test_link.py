import pytest

from jkv.server.process.link import Decoder, encode


@pytest.mark.parametrize("size", [1, 7, 10**6])
def test_messages_survive_however_the_bytes_are_split(size):
    messages = [("ready", None), [("abort", 1, None)], b"x" * 1000]
    data, decoder = b"".join(map(encode, messages)), Decoder()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert [message for piece in pieces for message in decoder.feed(piece)] == messages
