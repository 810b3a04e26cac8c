"""A row of a case table of TTK, CANN's test kit. Its cells are Python literals, which are parsed and never run."""

import ast
from functools import cached_property
from itertools import pairwise
from typing import Any

from ..base.typed import dtype_name, squeezed
from .sheets import Row

NAME = "testcase_name"
ACLNN, E2E = "aclnnCompressor", "cann_ops_transformer.ops.compressor"
INPUT_SLOTS = ("x", "wkv", "wgate", "state_cache", "ape", "state_block_table", "cu_seqlens", "seqused", "start_pos")
OUTPUT_SLOTS = {ACLNN: ("cmp_kv", "softmax_score", "kv", "state_cache_out"), E2E: ("cmp_kv", "state_cache_out")}
_SHAPES = "tensor_view_shapes"


def is_enabled(row: Row) -> bool:
    return not row.has("is_enabled") or row.text("is_enabled", required=False).lower() not in ("false", "0")


class TtkRow:
    def __init__(self, row: Row) -> None:
        self.row, typed = row, row.text("api_name")
        self.api = next((api for api in OUTPUT_SLOTS if typed.lower().removeprefix("torch.ops.") == api.lower()), "")
        if not self.api:
            row.refuse("api_name", f"{typed[:60]!r} is neither {ACLNN} nor {E2E}")

    def _literal(self, column: str, kind: Any) -> Any:
        try:
            value = ast.literal_eval(self.row.text(column))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = None
        if not isinstance(value, kind):
            self.row.refuse(
                column, f"it must be a plain Python {'dictionary' if kind is dict else 'tuple'} of literals"
            )
        return value

    def _by_slot(self, column: str) -> dict[str, Any]:
        values = self._literal(column, tuple | list)
        if len(values) < len(INPUT_SLOTS):
            self.row.refuse(column, f"it has {len(values)} slots, but needs those of {', '.join(INPUT_SLOTS)}")
        return dict(zip(INPUT_SLOTS, values, strict=False))

    def _of_the_cache(self, column: str) -> Any:
        """From one of the optional columns that describe a view."""
        given = self.row.has(column) and self.row.text(column, required=False)
        values = self._literal(column, tuple | list) if given else ()
        return dict(zip(INPUT_SLOTS, values, strict=False)).get("state_cache")

    @cached_property
    def shapes(self) -> dict[str, Any]:
        """None for an absent tensor."""
        shapes = self._by_slot(_SHAPES)
        ranks = {"x": (2, 3), "wkv": (2,), "wgate": (2,), "state_cache": (3,)}
        for name, shape in shapes.items():
            if (shape is not None or name in ranks) and not (
                _naturals(shape) and len(shape) in ranks.get(name, (1, 2))
            ):
                self.row.refuse(_SHAPES, f"{shape!r} is no shape for {name}")
        return shapes

    @cached_property
    def dtypes(self) -> dict[str, str]:
        dtypes = {name: dtype_name(each) for name, each in self._by_slot("tensor_dtypes").items()}
        if dtypes["x"] not in ("bfloat16", "float16"):
            self.row.refuse("tensor_dtypes", f"x is {dtypes['x']!r}, but must be bfloat16 or float16")
        return dtypes

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return {squeezed(str(name)): value for name, value in self._literal("attributes", dict).items()}

    def _attribute(self, name: str, default: Any) -> Any:
        value = self._attributes.get(squeezed(name))
        if value is not None and not _naturals(value if name.endswith("_values") else [value]):
            self.row.refuse("attributes", f"{name} is {value!r:.40}, but takes whole numbers from 0 up")
        return default if value is None else value

    @cached_property
    def scalars(self) -> dict[str, Any]:
        _, block_size, width = self.shapes["state_cache"]
        strides = self._of_the_cache("tensor_view_strides")
        stride = strides[0] if strides and _naturals(strides) else self._attribute("state_cache_stride_dim0", 0)
        defaults = {"cmp_ratio": 4, "coff": 1, "cache_mode": 1, "grad_enabled": False}
        scalars = {name: self._attribute(name, default) for name, default in defaults.items()}
        return scalars | {"state_cache_stride_dim0": stride or block_size * width}

    @property
    def cache_offset(self) -> int:
        """Elements before the cache in its buffer."""
        offset = self._of_the_cache("tensor_view_offsets")
        return offset if _naturals([offset]) else 0

    def fields(self, most_sequences: int) -> dict[str, Any]:
        shapes, scalars, refuse = self.shapes, self.scalars, self.row.refuse
        x, (width, hidden), (_, block_size, row_size) = shapes["x"], shapes["wkv"], shapes["state_cache"]
        if hidden != x[-1] or row_size != 2 * width or not scalars["coff"] or width % scalars["coff"]:
            refuse(_SHAPES, "x, wkv and state_cache must be [..., H], [C, H] and [pages, rows, 2C], with C = coff·D")
        if scalars["state_cache_stride_dim0"] < block_size * row_size:
            refuse("attributes", f"stateCacheStrideDim0 must be at least a page's size, {block_size * row_size}")
        fields = {name: scalars[name] for name in ("cmp_ratio", "coff", "cache_mode")}
        if len(x) == 3:
            if x[0] > most_sequences:
                refuse(_SHAPES, f"a batch of {x[0]} takes the table past its limit of sequences")
            fields |= {"layout": "BSH", "lengths": [x[1]] * x[0], **({} if x[0] else {"empty_length": x[1]})}
        else:
            edges = list(self._attribute("cu_seqlens_values", ()))
            if edges[:1] != [0] or edges != sorted(edges) or edges[-1] > x[0]:
                refuse("attributes", f"cu_seqlens_values must rise from 0 to at most T = {x[0]}")
            fields |= {"lengths": [stop - start for start, stop in pairwise(edges)], "spare_tokens": x[0] - edges[-1]}
        for name, default in {"seqused": fields["lengths"], "start_pos": [0] * len(fields["lengths"])}.items():
            fields[name] = None if shapes[name] is None else self._attribute(f"{name}_values", default)
        return fields | {
            "dtype": self.dtypes["x"],
            "hidden": hidden,
            "head_dim": width // scalars["coff"],
            "block_size": block_size,
            "cache_gap": scalars["state_cache_stride_dim0"] - block_size * row_size,
            "ape": shapes["ape"] is not None,
            "grad": bool(scalars["grad_enabled"]),
        }


def _naturals(values: Any) -> bool:
    return isinstance(values, tuple | list) and all(isinstance(each, int) and each >= 0 for each in values)
