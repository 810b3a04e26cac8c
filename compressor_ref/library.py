"""Goldens as the library gives them: with a way to save them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .base.limits import MAX_GIB
from .cases.selection import find, vary
from .goldens import golden as plain
from .goldens.make import golden_of, golden_of_own_inputs


@dataclass(frozen=True, repr=False, eq=False)
class Golden(plain.Golden):
    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes the golden, whole or not at all: npz, safetensors or bin. By default the path's suffix decides."""
        from .formats.golden_file import write_golden

        write_golden(self, Path(path), format)


def generate(name: str, /, *, max_gib: float = MAX_GIB, **case_fields: Any) -> Golden:
    """The golden of a named case, with any case fields overridden."""
    entry = vary(find(name), case_fields)
    assert entry is not None
    return _savable(golden_of(entry.case, entry.name, max_gib))


def golden_for(
    inputs: Mapping[str, Any], dtype: Any = None, *, name: str = "own_inputs", max_gib: float = MAX_GIB
) -> Golden:
    """The golden of the user's own inputs. `dtype` is io, for when the arrays do not tell it."""
    return _savable(golden_of_own_inputs(inputs, dtype, name, max_gib))


def load(path: str | os.PathLike[str]) -> Golden:
    """Opens a golden in any of its formats, and checks it against its checksums."""
    from .formats.golden_file import read_golden

    return _savable(read_golden(Path(path)))


def _savable(golden: plain.Golden) -> Golden:
    return Golden(*(getattr(golden, field.name) for field in fields(golden)))
