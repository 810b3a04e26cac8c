import sys
from pathlib import Path
from textwrap import dedent, indent

import numpy as np

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.faults import FAULTS
from compressor_ref.faults.plant import Planter

from .kernels import backend

ROOT = Path(__file__).parents[2]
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


def planted(golden, fault):
    return Planter(golden).results(FAULTS[fault])


def named(report):
    return [fault.name for fault in report.diagnosis.faults]


def failed(report):
    return {name for name, status in report.statuses.items() if status in ("fail", "missing")}


def kernel_file(body, path="my kernel.py", head=""):
    """A backend file that changes a right kernel's results, `out`. `seen` counts its calls."""
    head = f"import numpy as np\nfrom support.kernels import backend as right\nseen = []\n{dedent(head)}\n"
    body = indent(f"out = right(**i)\nseen.append(1)\n{dedent(body)}\nreturn out\n", "    ")
    Path(path).write_text(f"{head}def backend(**i):\n{body}")
    return f"{path}:backend"


def command(*words):
    """For a process of its own, in which the tests' kernels can be imported."""
    code = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); from compressor_ref.cli import main; main()"
    return [sys.executable, "-c", code, *map(str, words)]


def widened(results):
    return {name: values.astype(np.float32) for name, values in results.items()}


def one_line(result):
    """The error message of a refused command."""
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line
