"""One validated call of the operator."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, UINT8, Array, DType, Rows
from ..spec import hifloat8
from ..spec.compressor import Compressor, Parameters
from ..spec.norm_rope import NormRope
from ..spec.quantize import FORMATS, Quantizer
from .layout import BatchLayout
from .tensors import BYTE_RESULTS, KV_CACHE, RESULT_ORDER, RESULTS, STATE_CACHE, TENSORS


@dataclass(frozen=True, eq=False)
class Call:
    # Every input of the parts that the call has, in its true dtype and shape; None if absent. In a case of several
    # calls, the caches are those before the first.
    inputs: Mapping[str, Any]
    layout: BatchLayout

    @property
    def spec(self) -> Compressor:
        return self.layout.spec

    @property
    def io(self) -> DType:
        return self.spec.io

    @property
    def projected(self) -> bool:
        return "kv_proj" in self.inputs

    @property
    def has_backward(self) -> bool:
        return self.inputs["d_cmp_kv"] is not None

    @property
    def backward_alone(self) -> bool:
        """The saved tensors are inputs, and there is no forward."""
        return "kv" in self.inputs

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a result."""
        return tuple(map(int, self.required_shape(name)))

    def required_shape(self, name: str) -> tuple[int | str, ...]:
        """Of an input. An axis whose size the call leaves open keeps its name."""
        return tuple(size for axis in TENSORS[name].axes.split() for size in self._sizes.get(axis, (axis,)))

    @cached_property
    def _sizes(self) -> dict[str, tuple[int, ...]]:
        spec, layout, inputs = self.spec, self.layout, self.inputs
        sizes = {"D": spec.D, "C": spec.C, "2C": 2 * spec.C, "r": spec.r, "N": spec.coff * spec.r, "1": 1}
        sizes |= {"B": len(layout.lengths), "B+1": len(layout.lengths) + 1}
        for name in ("x", "state_cache", "kv_cache"):
            if inputs.get(name) is not None:
                axes = TENSORS[name].axes.split()
                sizes = dict(zip(axes[::-1], inputs[name].shape[::-1], strict=False)) | sizes
        if "rope_head_dim" in inputs:
            sizes["rope_head_dim"] = inputs["rope_head_dim"]
        if self.quantizer:
            sizes["row_bytes"] = self.quantizer.row_bytes
        return {axis: (size,) for axis, size in sizes.items()} | {"T": layout.token_shape, "R": layout.row_shape}

    def dtype(self, name: str) -> DType:
        """Of a result."""
        return {"io": self.io, "float32": FLOAT32, "uint8": UINT8}[RESULTS[name].dtype]

    def result_names(self, saved: bool) -> list[str]:
        """The results that the call has, as reports list them."""
        forward = not self.backward_alone
        has = {"forward": forward, "saved": forward and saved, "backward": self.has_backward}
        absent = {"d_x", "d_wkv", "d_wgate"} if self.projected else {"d_kv_proj", "d_score_proj"}
        absent |= {"cmp_kv"} if self.quantizer else set(BYTE_RESULTS)
        if self.inputs["state_cache"] is None:
            absent.add(STATE_CACHE)
        if self.inputs.get("kv_slots") is None:
            absent.add(KV_CACHE)
        return [name for name in RESULT_ORDER if has[RESULTS[name].part] and name not in absent]

    def flat(self, name: str) -> Array:
        """An input whose first axis is T or R, with that axis as one."""
        values = self.inputs[name]
        leading = len(self.layout.token_shape)
        return values.reshape(prod(values.shape[:leading]), *values.shape[leading:])

    def tokens(self, tokens: Rows) -> Array:
        """Some rows of what the specification takes as x."""
        if not self.projected:
            return _decoded(self.flat("x")[tokens])
        kv = self.flat("kv_proj")[tokens]
        scores = np.zeros_like(kv) if self.inputs["score_proj"] is None else self.flat("score_proj")[tokens]
        return np.concatenate([kv, scores], axis=1)

    def parameters(self) -> Parameters:
        inputs = self.inputs
        if self.projected:
            return Parameters(None, inputs["ape"])
        w = np.empty((2 * self.spec.C, inputs["wkv"].shape[1]), self.spec.accumulator)
        w[: self.spec.C] = _decoded(inputs["wkv"])
        w[self.spec.C :] = 0 if inputs["wgate"] is None else _decoded(inputs["wgate"])
        if "x_descale" not in inputs:
            return Parameters(w, inputs["ape"])
        descale = inputs["x_descale"] * np.concatenate([inputs["wkv_descale"], inputs["wgate_descale"]])
        return Parameters(w, inputs["ape"], descale)

    @cached_property
    def norm_rope(self) -> NormRope | None:
        """None if the call ends with pooling."""
        if "norm_weight" not in self.inputs:
            return None
        inputs, accumulator = self.inputs, self.spec.accumulator
        weight = None if inputs["norm_weight"] is None else inputs["norm_weight"].astype(accumulator)
        cos = sin = np.zeros((self.layout.row_count, 0), accumulator)
        if inputs["rope_cos"] is not None:
            cos, sin = (self.flat(name).astype(accumulator, copy=False) for name in ("rope_cos", "rope_sin"))
        return NormRope(weight, inputs["norm_eps"], cos, sin, inputs["rotary_mode"])

    @property
    def rope_positions(self) -> Array:
        return self.layout.row_positions if self.inputs["rope_positions"] is None else self.flat("rope_positions")

    @cached_property
    def quantizer(self) -> Quantizer | None:
        inputs = self.inputs
        if "kv_format" not in inputs:
            return None
        page_rows = inputs["kv_page_rows"] or 1
        return Quantizer(FORMATS[inputs["kv_format"]], self.spec.D, inputs["hadamard"], inputs["kv_layout"], page_rows)

    @cached_property
    def exit_rows(self) -> Array:
        """The output rows that a kernel must give: those that are not padding, and have a slot if there are slots."""
        rows = self.layout.rows
        if self.quantizer is None or self.inputs["kv_slots"] is None:
            return rows
        return rows[self.quantizer.stored(self.flat("kv_slots")[rows])]


def _decoded(values: Array) -> Array:
    return hifloat8.VALUES[values] if values.dtype == UINT8 else values
