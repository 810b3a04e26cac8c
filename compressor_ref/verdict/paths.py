"""Finds the path of roundings that explains a kernel's rows after pooling. One path must explain all rows of a call."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..base.blocks import as_rows, blocks, map_blocks
from ..base.dtypes import FLOAT32, Array
from ..bounds.tail import Interval, Path, Tail
from ..goldens.golden import Bounded
from ..operator.call import Call

SAMPLE_ROWS = 8
# How many values of some rows are wrong in their interval: [variants of a correct kernel, rows].
CountWrong = Callable[[Array, Interval], Array]


class Explanation(NamedTuple):
    path: Path
    interval: Interval
    wrong: Array  # how many values in each row, for the variant with the fewest

    @property
    def total(self) -> int:
        return int(self.wrong.sum())


@np.errstate(all="ignore")
def best_path(
    call: Call, pooled: Bounded, allow: frozenset[str], candidates: Iterable[Path], count_wrong: CountWrong
) -> Explanation:
    """The first path that leaves nothing wrong, or else the one that leaves least. Rows count among `exit_rows`."""
    rows = call.exit_rows

    def trial(chosen: Array) -> Callable[[Path], tuple[Interval, Array]]:
        where = as_rows(rows[chosen])
        tail, start = Tail(call, where, allow), Interval(pooled.values[where], pooled.limit.bound[where])
        return lambda path: (interval := tail.carry(start, path), count_wrong(chosen, interval))

    def on_all_rows(path: Path) -> Explanation:
        whole = Interval(*np.empty((2, len(rows), call.spec.D), FLOAT32))

        def on_block(block: slice) -> Array:
            (whole.centre[block], whole.radius[block]), counts = trial(every_row[block])(path)
            return counts

        return _explanation(path, whole, np.hstack(list(map_blocks(on_block, blocks(len(rows), call.spec.D)))))

    every_row = np.arange(len(rows))
    sample = every_row[:: len(rows) // SAMPLE_ROWS | 1]
    on_sample = trial(sample)
    sampled: list[Explanation] = []
    complete: list[Explanation] = []
    for path in candidates:
        sampled.append(_explanation(path, *on_sample(path)))
        if len(sample) == len(rows):
            complete.append(sampled[-1])
        elif not sampled[-1].total:
            complete.append(on_all_rows(path))
            # The rows that this path gets wrong will rule out the next ones sooner.
            sample = np.union1d(sample, np.flatnonzero(complete[-1].wrong)[:SAMPLE_ROWS])
            on_sample = trial(sample) if complete[-1].total else on_sample
        if complete and not complete[-1].total:
            break
    if not complete:
        return on_all_rows(min(sampled, key=lambda each: each.total).path)
    return min(complete, key=lambda each: each.total)


def _explanation(path: Path, interval: Interval, counts: Array) -> Explanation:
    return Explanation(path, interval, counts[counts.sum(axis=1).argmin()])


def describe_path(path: Path) -> str:
    if not path.steps:
        return "it rounds nowhere between the steps"
    steps = path.steps[0] if len(path.steps) == 1 else f"{', '.join(path.steps[:-1])} and {path.steps[-1]}"
    return f"it rounds to {path.dtype} after {steps}"
