"""Hands a kernel its tensors as a real caller would: strided, inside larger allocations, and with nothing cleared."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from math import prod
from typing import Any

import numpy as np
import torch

from ..backend.calling import Backend, BrokenRuleError, refuse_changed_input
from ..base.dtypes import Array
from ..base.tensors import to_numpy
from ..operator.keys import by_name
from ..operator.tensors import CACHES, KV_CACHE
from .convert import from_numpy

GUARD = 4096  # bytes before and after a tensor. It keeps the alignment that allocators give.
LONGEST_GAP = 2**16  # bytes between two pages that are guarded in full; of a longer gap, each end is
FILL = 0xFF  # NaN as a float and −1 as an index, so that reading a guard shows too


def backend(device: Any = "cuda") -> Callable[[Callable[..., Mapping[str, Any]]], Backend]:
    """Makes a backend of a function that takes the same keywords, with arrays as tensors on `device`.

    It may update the caches in place, and leave them out of what it returns.
    """
    if callable(device):
        raise TypeError('write @backend(device="cuda"), with the device that the kernel runs on')
    if str(device).startswith("npu"):
        import_module("torch_npu")  # which makes the device known

    def decorate(kernel: Callable[..., Mapping[str, Any]]) -> Backend:
        @wraps(kernel)
        def on_device(**inputs: Any) -> dict[str, Any]:
            strides = {"state_cache": inputs.get("state_cache_stride_dim0")}
            arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray) and value.ndim}
            buffers = {name: _Buffer(name, values, strides.get(name), device) for name, values in arrays.items()}
            with _poisoned_memory():
                returned = kernel(**inputs | {name: buffer.tensor for name, buffer in buffers.items()})
            # Copying to the host waits for the kernel, and brings out its errors.
            results = {name: to_numpy(value) for (_, name), value in by_name(returned or {}).items()}
            for name, buffer in buffers.items():
                buffer.refuse_changed_guards()
                if name not in CACHES:
                    refuse_changed_input(name, to_numpy(buffer.tensor), arrays[name])
                elif name not in results:
                    results.setdefault(CACHES[name], to_numpy(buffer.tensor))
            gives_both = {"kv_rows", KV_CACHE} <= results.keys()
            if gives_both and np.array_equal(results[KV_CACHE], inputs.get("kv_cache", ())):
                del results[KV_CACHE]  # it has a page layout of its own
            return results

        on_device.__signature__ = inspect.signature(kernel)  # type: ignore[attr-defined]
        return on_device

    return decorate


class _Buffer:
    def __init__(self, name: str, values: Array, page_stride: int | None, device: Any) -> None:
        """`page_stride` is in elements, from one index of the first axis to the next."""
        self._name, source = name, from_numpy(np.ascontiguousarray(values))
        self._pages, self._page = len(values), prod(values.shape[1:]) * values.itemsize
        self._stride = page_stride * values.itemsize if page_stride else self._page
        self._size = max(0, self._pages - 1) * self._stride + self._page if self._pages else 0
        try:
            # On a CPU, memory that is never touched is never really given out.
            self._bytes = torch.empty(GUARD + self._size + GUARD, dtype=torch.uint8, device=device)
        except RuntimeError:
            if self._size < 2**31:
                raise
            raise NotImplementedError(f"{device} cannot hold a cache whose pages span over 2 GiB") from None
        inner = source[:1].contiguous().stride()[1:] if values.size else source.stride()[1:]
        typed = self._bytes[GUARD : GUARD + self._size].view(source.dtype)
        self.tensor = typed.as_strided(values.shape, (self._stride // values.itemsize, *inner)).detach()
        self.tensor.copy_(source)
        for _, guard in self._guards():
            guard.fill_(FILL)

    def _guards(self) -> Iterator[tuple[Callable[[int, int], str], torch.Tensor]]:
        """Each as [stretches, bytes], with how to say where one of its bytes is."""
        gap, end = self._stride - self._page, GUARD + self._size
        yield lambda _, byte: f"{GUARD - byte} bytes before its start", self._bytes[None, :GUARD]
        yield lambda _, byte: f"{byte} bytes past its end", self._bytes[None, end:]
        ends = {0: gap} if gap <= LONGEST_GAP else {0: GUARD, gap - GUARD: GUARD}
        for start, size in ends.items() if gap and self._pages > 1 else ():
            between = self._bytes.as_strided((self._pages - 1, size), (self._stride, 1), GUARD + self._page + start)
            yield lambda page, byte, start=start: f"{start + byte} bytes into the gap after page {page}", between  # type: ignore[misc]

    def refuse_changed_guards(self) -> None:
        for place, guard in self._guards():
            if len(changed := np.argwhere(guard.cpu().numpy() != FILL)):
                detail = f"{len(changed)} bytes, the first {place(*changed[0])}"
                raise BrokenRuleError(f"it wrote outside {self._name}", detail)


@contextmanager
def _poisoned_memory() -> Iterator[None]:
    """In its deterministic mode, PyTorch fills what `empty` gives with NaN, or the largest integer; in C++ too."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*[Dd]eterministic")  # nobody asked for that part of the mode
            yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
