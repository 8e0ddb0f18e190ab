"""One sequence's hold on a paged cache, and which of its pages it must keep."""

import hashlib
from array import array
from dataclasses import dataclass, field

GONE = -1


@dataclass(frozen=True)
class Retention:
    """Pages that no layer will read again go back to the pool."""

    page_size: int
    window: int | None = None  # the widest of any layer; None keeps everything
    sink_tokens: int = 0

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    @property
    def sink_pages(self) -> int:
        return self.pages(self.sink_tokens)

    def first_live(self, position: int) -> int:
        """The first column after the sinks that a query at `position` or later reads."""
        behind = 0 if self.window is None else (position - self.window + 1) // self.page_size
        return max(self.sink_pages, behind)

    def live_columns(self, tokens: int) -> list[int]:
        """The columns, among those of the first `tokens`, that later tokens read."""
        end = self.pages(tokens)
        return [*range(min(self.sink_pages, end)), *range(self.first_live(tokens), end)]

    @property
    def most_pages(self) -> int | None:
        """The pages that let a sequence of any length advance."""
        return None if self.window is None else self.sink_pages + self.pages(self.window) + 1


@dataclass(slots=True, eq=False)
class Lease:
    """It outlives preemption; only `tokens`, `salt` and `keys` mean anything while `row` is None."""

    tokens: list[int]  # the sequence's own list, which grows
    salt: bytes
    keys: list[bytes] = field(default_factory=list)
    row: int | None = None
    pages: list[int] = field(default_factory=list)  # by column; GONE behind the window
    computed: int = 0  # tokens sent to the device, including steps in flight
    written: int = 0  # tokens known to be in their pages, and finite
    released: int = 0  # columns between the sinks and this one are GONE
    skipped: int = 0  # tokens that a sparse table leaves out
    fresh: bool = True  # the device has not yet seen this sequence in this row
    lookback: int = 1  # the window is kept for a query this far back: a fork computes the last token again

    def hash_pages(self, count: int, page_size: int, root: bytes) -> list[bytes]:
        """Keys of at least the first `count` pages. Each covers `root`, the salt and all tokens so far."""
        keys = self.keys
        for column in range(len(keys), count):
            before = keys[-1] if keys else hashlib.sha256(root + self.salt).digest()
            tokens = array("I", self.tokens[column * page_size : (column + 1) * page_size])
            keys.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return keys
