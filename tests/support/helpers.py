from pathlib import Path

import numpy as np

import compressor_ref as cr
from compressor_ref.backend import call_backend

from .kernels import backend

ROOT = Path(__file__).parents[2]
KERNEL_FILE = Path(__file__).with_name("kernels.py")
BACKWARD_INPUTS = ("x", "wkv", "wgate", "d_cmp_kv", "cmp_ratio", "cu_seqlens", "seqused", "start_pos", "coff")


def forward(inputs, **changes):
    return cr.compressor(**{name: value for name, value in (inputs | changes).items() if name != "d_cmp_kv"})


def everything(inputs):
    """Every output of the library's forward and backward, by name."""
    out = forward(inputs, grad_enabled=True)
    grads = cr.compressor_grad(
        **{name: inputs[name] for name in BACKWARD_INPUTS}, softmax_score=out.softmax_score, kv=out.kv
    )
    return vars(out) | vars(grads)


def in_float64(inputs):
    floats = ("x", "wkv", "wgate", "d_cmp_kv", "ape", "state_cache")
    return inputs | {name: inputs[name].astype(np.float64) for name in floats if inputs[name] is not None}


def right_results(golden):
    return call_backend(backend, golden)


def widened(results):
    return {name: values.astype(np.float32) for name, values in results.items()}


def one_line(result):
    """The error message of a refused command."""
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line
