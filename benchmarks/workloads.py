"""The inputs that the timings use, and a right kernel for them that costs next to nothing beside its products."""

from measure import scaled

import compressor_ref as cr

BASE = "th_c4a_bf16"
PREFILL = {
    "c4a 4096": {"lengths": [scaled(4096)]},
    "c4li 8192": {"lengths": [scaled(8192)], "head_dim": 128},
    "c128a 8192": {"lengths": [scaled(8192)], "cmp_ratio": 128, "coff": 1},
    "c4a, H=7168, 22 ragged": {
        "lengths": [scaled(2048)] + [scaled(131)] * 21,
        "start_pos": [0] + [77] * 21,
        "hidden": 7168,
    },
}
DECODE = {"lengths": [1] * 256, "start_pos": list(range(100, 356)), "block_size": 8, "grad": False}
BATCH = ("x", "wkv", "wgate", "cu_seqlens", "seqused", "start_pos", "cmp_ratio", "coff")


def serving(steps, prefill=0, sequences=2):
    """A prefill, and then a token at a time."""
    starts = [(0, prefill)] * bool(prefill) + [(prefill + step, 1) for step in range(steps)]
    calls = "/".join(",".join(f"{b}:{start}+{count}" for b in range(sequences)) for start, count in starts)
    return {"calls": calls, "grad": False}


def forward(inputs, inplace=True):
    cache = {name: inputs[name] for name in ("state_cache", "ape", "state_block_table", "cache_mode")}
    return cr.compressor(**{name: inputs[name] for name in BATCH}, **cache, grad_enabled=True, inplace=inplace)


def backward(inputs, out):
    saved = {"d_cmp_kv": inputs["d_cmp_kv"], "softmax_score": out.softmax_score, "kv": out.kv}
    return cr.compressor_grad(**{name: inputs[name] for name in BATCH}, **saved)


def right(**inputs):
    out = forward(inputs)
    results = {"cmp_kv": out.cmp_kv, "state_cache_out": out.state_cache_out}
    if inputs["d_cmp_kv"] is not None:
        results |= {"softmax_score": out.softmax_score, "kv": out.kv} | vars(backward(inputs, out))
    return results


def known_fault(**inputs):
    return right(**inputs | {"ape": None})


def unknown_fault(**inputs):
    results = right(**inputs)
    results["cmp_kv"][..., 5::7] *= -1
    return results


def fault_in_the_backward(**inputs):
    results = right(**inputs)
    if "d_x" in results:
        results["d_x"][..., -3:] *= -1
    return results
