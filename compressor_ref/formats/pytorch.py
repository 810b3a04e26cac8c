"""Reads what `torch.save` wrote, by an allow-list and never by plain unpickling. That includes CANN's batch files."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np

from ..base.errors import InputError
from ..base.tensors import as_lazy
from ..base.wording import one_line

_FIX = "torch.save({'cmp_kv': cmp_kv, ...}, path)"
# CANN's batch file has these under the operator's names. Its expected values are its own golden's, and not results.
_BATCH_INPUTS = ("x", "wkv", "wgate", "ape", "cu_seqlens", "seqused", "start_pos", "cmp_ratio", "coff", "cache_mode")


def load(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise InputError(
            f"{path} is a PyTorch file, and torch is not installed; or use np.savez(path, **results)"
        ) from None
    if torch.__version__ < "2.6":  # its `<` compares versions
        raise InputError(f"{path} is a PyTorch file, and PyTorch before 2.6 may run code from one; or use np.savez")
    try:
        with torch.serialization.safe_globals(_plain_numpy()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise InputError(f"{path} holds more than tensors, and is never unpickled; use {_FIX}") from None
    except MemoryError:
        raise
    except Exception as error:  # a cut or damaged pickle raises nearly anything
        raise InputError(f"{path} is truncated or damaged: {one_line(error)}") from None


def _plain_numpy() -> list[Any]:
    """What rebuilds arrays and scalars of numbers, under the names that NumPy 1 and NumPy 2 give it."""
    makers = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}
    named = [(maker, f"numpy.{core}.multiarray.{name}") for name, maker in makers.items() for core in ("core", "_core")]
    dtypes = (type(np.dtype(name)) for name in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64"))
    return [*named, np.ndarray, np.dtype, *dtypes]


def load_dictionary(path: Path) -> dict[str, Any]:
    content = load(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a dictionary by name; use {_FIX}")
    return _batch_inputs(path, content) if "kv_state" in content else content


def _batch_inputs(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    if missing := [key for key in ("score_state", "block_table") if content.get(key) is None]:
        raise InputError(f"{path} has kv_state, as CANN's batch files do, but no {missing[0]}")
    halves = [as_lazy(content[key]).read() for key in ("kv_state", "score_state")]
    if halves[0].shape != halves[1].shape or halves[0].ndim != 3:
        raise InputError(f"kv_state and score_state in {path} must both be [pages, block_size, C]")
    inputs = {name: content.get(name) for name in _BATCH_INPUTS}
    inputs |= {"state_cache": np.concatenate(halves, axis=2), "state_block_table": content["block_table"]}
    if "ape" not in content:  # CompressorV2's, whose operator has no overlap and always a ring
        inputs |= {"coff": 1, "cache_mode": 2, "ring_policy": "last"}
    return inputs
