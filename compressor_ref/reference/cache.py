"""The state cache: which rows a call reads and stores."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from .arrays import Array
from .walk import Walk, oldest_needed, spread


class Slots(NamedTuple):
    """Positions of sequences, and the cache row that each lives in."""

    sequence: Array
    position: Array
    page: Array
    row: Array

    def where(self, chosen: Array | slice) -> "Slots":
        return Slots(*(field[chosen] for field in self))

    def describe(self, index: int) -> str:
        return f"sequence {self.sequence[index]}, position {self.position[index]}"


@dataclass(frozen=True)
class Paging:
    table: Array  # linear: [B, n]; ring: [B]
    pages: int
    block_size: int
    stride: int  # elements from one page to the next on a device; changes no value

    @property
    def ring(self) -> bool:
        return self.table.ndim == 1

    def locate(self, positions: Iterable[range]) -> Slots:
        """The slots of each sequence's `positions`."""
        sequence, position = spread(positions)
        column, row = np.divmod(position, self.block_size)
        if not self.ring and (beyond := np.flatnonzero(column >= self.table.shape[1])).size:
            at = beyond[0]
            raise InputError(
                f"state_block_table has {self.table.shape[1]} columns, but sequence {sequence[at]}, "
                f"position {position[at]} needs column {column[at]} (block_size {self.block_size})"
            )
        slots = Slots(sequence, position, self.table[sequence] if self.ring else self.table[sequence, column], row)
        if (outside := np.flatnonzero((slots.page < 0) | (slots.page >= self.pages))).size:
            raise InputError(
                f"state_block_table gives page {slots.page[outside[0]]} for {slots.describe(outside[0])}, "
                f"but state_cache has {self.pages} pages"
            )
        return slots

    def flat(self, slots: Slots) -> Array:
        """Row numbers in the cache seen as [pages·block_size, 2C]."""
        return slots.page * self.block_size + slots.row

    def reads(self, walk: Walk) -> Slots:
        return self.locate(span.history for span in walk.spans)

    def stores(self, walk: Walk) -> Slots:
        """A ring stores what a later call needs. A linear cache stores everything, except on page 0."""
        if self.ring:
            return self.locate(needed_later(walk))
        slots = self.locate(span.positions for span in walk.spans)
        return slots.where(slots.page != 0)

    def optional_stores(self, walk: Walk) -> Slots:
        """What a ring may store besides: the rest of the call's last `block_size` positions."""
        return self.locate(
            range(max(span.positions.start, span.positions.stop - self.block_size), needed.start)
            if self.ring
            else range(0)
            for span, needed in zip(walk.spans, needed_later(walk), strict=True)
        )


def needed_later(walk: Walk) -> list[range]:
    """For each sequence, the positions of this call that the next group's window takes."""
    return [
        range(max(each.start, oldest_needed(each.stop, walk.ratio, walk.coff)), each.stop)
        for each in (span.positions for span in walk.spans)
    ]


def refuse_clashes(paging: Paging, reads: Slots, stores: Slots) -> None:
    """A device gives no defined result if a row is stored twice, or stored by one sequence and read by another."""
    if not stores.page.size:
        return
    stores = stores.where(np.argsort(paging.flat(stores), kind="stable"))
    stored, read = paging.flat(stores), paging.flat(reads)

    def clash(store: int, other: str) -> InputError:
        return InputError(
            f"state_block_table puts {stores.describe(store)} in page {stores.page[store]}, "
            f"row {stores.row[store]}, which {other}"
        )

    if (twice := np.flatnonzero(stored[1:] == stored[:-1])).size:
        raise clash(twice[0], f"also stores {stores.describe(twice[0] + 1)}")
    nearest = np.searchsorted(stored, read).clip(max=len(stored) - 1)
    if (shared := np.flatnonzero((stored[nearest] == read) & (stores.sequence[nearest] != reads.sequence))).size:
        raise clash(nearest[shared[0]], f"is read for {reads.describe(shared[0])}")


def warn_of_page_zero(paging: Paging | None, reads: Slots) -> None:
    if paging and not paging.ring and (unallocated := np.flatnonzero(reads.page == 0)).size:
        warnings.warn(
            f"{reads.describe(unallocated[0])} reads its history from page 0, which means unallocated: "
            "check state_block_table",
            stacklevel=4,  # the caller of the entry point
        )
