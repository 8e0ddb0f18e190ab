"""Page tables. The cache manager edits a NumPy copy, and each step sends the device only what changed."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
from jaxtyping import Int


class TableUpdates(NamedTuple):
    """Entries to set. A row beyond the table is padding."""

    row: Int[Any, " updates"]
    column: Int[Any, " updates"]
    block: Int[Any, " updates"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PageTables:
    """Entry [t * rows + r, c] is the block of table t that holds row r's positions from `c * page_size` on.

    Columns go by position, so a window shifts nothing: it leaves stale entries, which no kernel reads.
    """

    blocks: Int[Any, "tables*rows columns"]

    def updated(self, updates: TableUpdates) -> Self:
        """The device's copy with some entries changed."""
        return type(self)(self.blocks.at[updates.row, updates.column].set(updates.block, mode="drop"))
