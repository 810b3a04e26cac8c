"""Writes goldens as TTK's replay folders, with the table that goes with them."""

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..base.dtypes import Array
from ..base.errors import InputError
from ..goldens.golden import Golden, ReferenceCaches
from ..operator.tensors import STATE_CACHE, TENSORS
from .drafts import contents, replacing
from .ttk_table import ACLNN, INPUT_SLOTS, NAME, OUTPUT_SLOTS
from .writing import file_name, write_raw

TABLE = "cases.csv"
MOST_CACHE_BYTES = 2**30  # a strided cache is written as its whole buffer
_BUFFERS = OUTPUT_SLOTS[ACLNN][:3]  # older versions of TTK want the output buffers among the inputs
_COLUMNS = (
    *(NAME, "api_name", "tensor_view_shapes", "tensor_dtypes", "attributes", "output_tensor_indexes"),
    *("output_inplace_indexes", "input_data_ranges", "precision_tolerances", "absolute_precision", "tensor_formats"),
    *("tensor_storage_shapes", "tensor_view_strides"),
)


def obstacle(golden: Golden) -> str:
    """Why TTK cannot replay a golden, if it cannot."""
    call = golden.calls[0]
    if len(golden.calls) > 1:
        return "TTK replays single calls"
    if call.projected or call.norm_rope or "x_descale" in call.inputs or call.inputs["state_cache"] is None:
        return f"{ACLNN} goes from x and a state cache to the pooled rows"
    if 4 * len(call.inputs["state_cache"]) * call.inputs["state_cache_stride_dim0"] > MOST_CACHE_BYTES:
        return "its cache would be written with the gaps between its pages, which take over 1 GiB"
    return ""


class ReplayFolder:
    """Adds cases to a folder and to its table. Those that are already there stay, unless they have the same name."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.table = folder, folder / TABLE
        self._rows: dict[str, dict[str, Any]] = {}
        if self.table.exists():
            with self.table.open(encoding="utf-8", errors="replace", newline="") as file:
                reader = csv.DictReader(file)
                if tuple(reader.fieldnames or ()) != _COLUMNS:
                    raise InputError(f"cannot write {self.table}: it is not a table that `gen` wrote; move it first")
                self._rows = {row[NAME]: row for row in reader}

    def add(self, golden: Golden) -> Path:
        name = file_name(golden.name.replace("@", "."), plain="A-Za-z0-9_.-")
        path = self.folder / name
        for file in contents(path) if path.is_dir() else []:
            if name not in self._rows or not re.fullmatch(r"(input|golden)_\d+_\w+\.bin", file.name):
                raise InputError(f"cannot write {path}: it holds {file.name}, which `gen` did not write; move it first")
        inputs, outputs = _inputs(golden), _outputs(golden)
        with replacing(path) as draft:
            draft.mkdir()
            for role, tensors in (("input", _as_stored(golden, inputs)), ("golden", outputs)):
                for slot, values in enumerate(tensors.values()):
                    if values is None:
                        (draft / f"{role}_{slot}_none.bin").touch()
                    else:
                        shape = f"__shape_{'x'.join(map(str, values.shape))}" if role == "golden" else ""
                        write_raw(draft / f"{role}_{slot}_{values.dtype.name}{shape}.bin", values)
        self._rows[name] = _row(name, golden, inputs)
        return path

    def write_table(self) -> None:
        with replacing(self.table) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows(self._rows.values())


def _inputs(golden: Golden) -> dict[str, Array | None]:
    call = golden.calls[0]
    buffers = {name: np.zeros(call.shape(name), call.dtype(name)) for name in _BUFFERS}
    return {name: call.inputs[name] for name in INPUT_SLOTS} | buffers


def _as_stored(golden: Golden, inputs: dict[str, Array | None]) -> dict[str, Array | None]:
    cache, stride = (golden.calls[0].inputs[name] for name in ("state_cache", "state_cache_stride_dim0"))
    if stride == cache[0].size:
        return inputs
    return inputs | {"state_cache": np.pad(cache.reshape(len(cache), -1), ((0, 0), (0, stride - cache[0].size)))}


@np.errstate(over="ignore")
def _outputs(golden: Golden) -> dict[str, Array | None]:
    values = golden.expected[0].values | {STATE_CACHE: ReferenceCaches(golden).before(1, STATE_CACHE)}
    dtype = golden.calls[0].dtype
    return {name: values[name].astype(dtype(name)) if name in values else None for name in OUTPUT_SLOTS[ACLNN]}


def _row(name: str, golden: Golden, inputs: dict[str, Array | None]) -> dict[str, Any]:
    scalars = golden.calls[0].inputs
    attributes = {"cmpRatio": scalars["cmp_ratio"], "coff": scalars["coff"], "cacheMode": scalars["cache_mode"]}
    attributes |= {"stateCacheStrideDim0": scalars["state_cache_stride_dim0"], "gradEnabled": golden.saved}
    for each in ("cu_seqlens", "seqused", "start_pos"):
        if scalars[each] is not None:
            attributes[f"{each}_values"] = scalars[each].tolist()
    shapes = {key: None if values is None else values.shape for key, values in inputs.items()}
    row: dict[str, Any] = {
        NAME: name,
        "api_name": ACLNN,
        "tensor_view_shapes": tuple(shapes.values()),
        "tensor_dtypes": tuple(TENSORS[key].dtype if each is None else each.dtype.name for key, each in inputs.items()),
        "attributes": attributes,
        "output_tensor_indexes": (9, 10, 11, 3),
        "output_inplace_indexes": (3,),
        "input_data_ranges": ((0, 0),) * len(inputs),  # a replay draws no data
        "precision_tolerances": ((0.0078125, 0.005),),  # Compressor's comparison ignores this and the next
        "absolute_precision": 0.0001,
        "tensor_formats": ("ND",) * len(inputs),
    }
    (pages, block_size, width), stride = scalars["state_cache"].shape, scalars["state_cache_stride_dim0"]
    if stride != block_size * width:
        strides = {key: None if each is None else _element_strides(each) for key, each in inputs.items()}
        row["tensor_storage_shapes"] = tuple((shapes | {"state_cache": (pages, stride)}).values())
        row["tensor_view_strides"] = tuple((strides | {"state_cache": (stride, width, 1)}).values())
    return row


def _element_strides(values: Array) -> tuple[int, ...]:
    return tuple(int(np.prod(values.shape[axis + 1 :])) for axis in range(values.ndim))
