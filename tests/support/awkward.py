"""Tensors that users really have, on which a statistical tolerance fails correct kernels."""

import numpy as np

import compressor_ref as cr

from .kernels import IO


def _inputs(dtype="bfloat16", fill=None, **fields):
    """A case's inputs, with some tensors replaced by `fill[name](rng, old values)`."""
    fields = {"hidden": 256, "head_dim": 8, "lengths": [22, 13], "start_pos": [0, 6], "data": "normal"} | fields
    inputs, rng = cr.generate("two_groups", dtype=dtype, **fields).inputs, np.random.default_rng(7)
    for name, make in (fill or {}).items():
        old = inputs[name]
        inputs[name] = np.broadcast_to(make(rng, old.astype(np.float32)), old.shape).astype(old.dtype)
    return inputs


def _constant(value):
    return lambda rng, old: value


def _times(factor):
    return lambda rng, old: old * factor


def _positive(rng, old):
    return np.abs(old)


def _uniform(rng, old):
    return rng.uniform(-10, 10, old.shape)


def _outliers(rng, old):
    return old * np.where(np.arange(old.shape[-1]) % 61 == 0, 1000, 1)


def _repeated(rng, old):
    return old[np.arange(len(old)) % 4]


def _masked_history(rng, old):
    old[:, ::2, old.shape[-1] // 2 :] = -np.inf
    return old


ONES = {"d_cmp_kv": _constant(1)}
LONG = {"lengths": [16384], "start_pos": None, "hidden": 16, "head_dim": 4, "block_size": 128}
WIDE = {"hidden": 10240, "head_dim": 2}
OPERANDS = ("x", "wkv", "wgate")
RECIPES = {
    "sum_loss_constant_tokens": {"fill": ONES | {"x": _constant(0.3)}, **LONG},
    "sum_loss_repeated_tokens": {"fill": ONES | {"x": _repeated}, **LONG},
    "sum_loss_flat_softmax": {"fill": ONES | {"wgate": _constant(0), "ape": _constant(0)}, "cmp_ratio": 3, **LONG},
    "all_positive": {"fill": dict.fromkeys(OPERANDS, _positive), **WIDE},
    "all_constant": {"fill": {"x": _constant(0.7), "wkv": _constant(0.013), "wgate": _constant(0.0021)}, **WIDE},
    "tiny_shapes": {"hidden": 8, "head_dim": 1},
    "one_row_windows": {"hidden": 8, "head_dim": 4, "cmp_ratio": 1, "coff": 1},
    "uniform_10": {"fill": dict.fromkeys((*OPERANDS, "ape", "state_cache", "d_cmp_kv"), _uniform), "hidden": 4096},
    "outlier_channels": {"fill": {"x": _outliers}},
    "loss_scaling": {"fill": {"d_cmp_kv": _times(2**14)}},
    "subnormal_gradients": {"fill": {"d_cmp_kv": _times(2.0**-18)}},
    "near_1e-37": {"fill": {"x": _times(1e-37)}},
    "gradient_near_1e-37": {"fill": {"d_cmp_kv": _times(1e-37)}},
    "nan_in_untouched_pages": {"nan_unused": True, "seqused": [17, 13]},
    "minus_infinity_in_cache": {"fill": {"state_cache": _masked_history}},
    "long_flat_window": {"fill": {"wgate": _times(1e-3), "ape": _constant(0), "x": _positive, "wkv": _positive},
                         "cmp_ratio": 128, "lengths": [300, 130]},
}  # fmt: skip
NAMES = [f"{recipe}:{dtype}" for recipe in RECIPES for dtype in IO if dtype != "float32"]


def awkward(name):
    recipe, dtype = name.split(":")
    with np.errstate(all="ignore"):
        return _inputs(dtype, **RECIPES[recipe])
