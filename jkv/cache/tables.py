"""Page tables. The scheduler edits a NumPy copy, and each step sends the device only what changed."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
from jaxtyping import Int


class TableUpdates(NamedTuple):
    """Entries to set. A row beyond the table is padding."""

    row: Int[Any, " updates"]
    column: Int[Any, " updates"]
    page: Int[Any, " updates"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PageTables:
    """`pages[row, c]` holds positions from `c * page_size` on, so windows need no shifting."""

    pages: Int[Any, "rows columns"]

    def updated(self, updates: TableUpdates) -> Self:
        """The device's copy with some entries changed."""
        return type(self)(self.pages.at[updates.row, updates.column].set(updates.page, mode="drop"))
