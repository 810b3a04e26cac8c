"""Working through large arrays a block at a time, on all cores."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cache
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .dtypes import Array, Rows

if TYPE_CHECKING:
    from concurrent.futures import Future

Item = TypeVar("Item")
Result = TypeVar("Result")

BLOCK = 1 << 18  # elements: a few float32 arrays of this size stay in the processor's cache
FEW_BLOCKS = 8  # fewer than this are not worth starting threads
MOST_THREADS = 8  # on short NumPy calls, more only wait for the interpreter
_threads_busy = Lock()


def as_rows(indices: Array) -> Rows:
    """Rising indices without a gap become a slice, which copies nothing."""
    if len(indices) and indices[-1] - indices[0] + 1 == len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


def blocks(count: int, width: int = 1) -> list[slice]:
    """Cuts `count` rows of `width` elements into blocks.

    >>> blocks(5, BLOCK // 2)
    [slice(0, 2, None), slice(2, 4, None), slice(4, 5, None)]
    """
    size = max(1, BLOCK // max(1, width))
    return [slice(begin, min(count, begin + size)) for begin in range(0, count, size)]


def map_blocks(work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
    """`map`, for elementwise work on blocks."""
    threads = min(MOST_THREADS, _blas_threads()) if len(items) >= FEW_BLOCKS else 1
    # Handing blocks to threads one by one would take as long as the work.
    size = 1 if threads == 1 else max(1, min(FEW_BLOCKS, len(items) // threads))
    batches = [items[begin : begin + size] for begin in range(0, len(items), size)]
    for results in _map(lambda batch: [work(item) for item in batch], batches, threads):
        yield from results


def map_products(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, for work around matrix products. With too few items for every core, BLAS spreads each product."""
    threads = _blas_threads() if len(items) > 1 else 1
    return _map(work, items, threads if len(items) >= threads else 1)


def _map(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> Iterator[Result]:
    def quietly(item: Item) -> Result:
        with np.errstate(all="ignore"):  # like a device, let NaN and infinity run through
            return work(item)

    if threads == 1 or not _threads_busy.acquire(blocking=False):
        yield from map(quietly, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    try:
        # BLAS alone would use every core for the products, and one core for all the work between them.
        with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            waiting: deque[Future[Result]] = deque()
            for item in items:
                waiting.append(pool.submit(quietly, item))
                if len(waiting) > threads:  # results are large, so few may wait
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
    finally:
        _threads_busy.release()


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    """So OMP_NUM_THREADS and its like limit these threads too."""
    return min((library.num_threads for library in _blas().lib_controllers), default=1)
