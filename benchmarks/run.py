"""The figures of docs/performance.md.

env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/run.py [operator verdict commands scaling memory]
"""

import sys
import time
import tracemalloc
from compileall import compile_dir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measure import best, command, python, show, tokens

import compressor_ref as cr
from compressor_ref.backend import try_backend
from compressor_ref.testing import cases

BASE = "th_c4a_bf16"
PREFILL = {
    "c4a 4096": {"lengths": [tokens(4096)]},
    "c4li 8192": {"lengths": [tokens(8192)], "head_dim": 128},
    "c128a 8192": {"lengths": [tokens(8192)], "cmp_ratio": 128, "coff": 1},
    "c4a, H=7168, 22 ragged": {
        "lengths": [tokens(2048)] + [tokens(131)] * 21,
        "start_pos": [0] + [77] * 21,
        "hidden": 7168,
    },
}
DECODE = {"lengths": [1] * 256, "start_pos": list(range(100, 356)), "block_size": 8}
BATCH = ("x", "wkv", "wgate", "cu_seqlens", "seqused", "start_pos", "cmp_ratio", "coff")


def forward(inputs):
    cache = {name: inputs[name] for name in ("state_cache", "ape", "state_block_table", "cache_mode")}
    return cr.compressor(**{name: inputs[name] for name in BATCH}, **cache, grad_enabled=True, inplace=True)


def backward(inputs, out):
    saved = {"d_cmp_kv": inputs["d_cmp_kv"], "softmax_score": out.softmax_score, "kv": out.kv}
    return cr.compressor_grad(**{name: inputs[name] for name in BATCH}, **saved)


def library_results(inputs):
    out = forward(inputs)
    return vars(out) | (vars(backward(inputs, out)) if inputs["d_cmp_kv"] is not None else {})


def against_products(label, fields, with_backward=True):
    inputs = cr.generate(BASE, **fields).inputs
    io, narrow = inputs["x"].dtype, [inputs["x"], np.concatenate([inputs["wkv"], inputs["wgate"]])]
    x, w = (each.astype(np.float32) for each in narrow)
    y, out = x @ w.T, forward(inputs)

    def casts(*results):
        """NumPy's own float16 casts are slow, and count as part of the floor."""
        if io == np.float16:
            return [each.astype(np.float32) for each in narrow] + [each.astype(io) for each in results]
        return None

    ours, floor = best(lambda: forward(inputs), lambda: (x @ w.T, casts()))
    show(f"forward, {label}", f"{ours / floor:.2f} × product")
    if with_backward:
        ours, floor = best(lambda: backward(inputs, out), lambda: casts(y @ w, y.T @ x, y))
        show(f"backward, {label}", f"{ours / floor:.2f} × products")


def operator():
    for label, fields in PREFILL.items():
        against_products(label, fields)
    for label in ("c4a 4096", "c4li 8192"):
        against_products(f"{label}, float16", PREFILL[label] | {"dtype": "float16"})
    against_products("decode of 256, 24 MiB cache", DECODE | {"grad": False}, with_backward=False)
    against_products(
        "decode of 256, 1.0 GiB cache", DECODE | {"grad": False, "block_size": tokens(512)}, with_backward=False
    )


def verdict():
    for label in ("c4a 4096", "c128a 8192"):
        golden = cr.generate(BASE, **PREFILL[label])
        results = library_results(golden.inputs)
        del results["valid_rows"]
        wide = {name: values.astype(np.float32) for name, values in results.items()}
        elements = sum(values.size for values in results.values())
        for kind, outputs in (("io", results), ("float32", wide)):
            (taken,) = best(lambda golden=golden, outputs=outputs: cr.check(golden, outputs))
            show(f"comparing, {label}, results in {kind}", f"{taken / elements * 1e9:.2f} ns an element")
        wrong = library_results(golden.inputs | {"ape": None})
        nearly = wide | {"cmp_kv": wide["cmp_kv"] * 1.003}
        for kind, outputs in (("a known fault", wrong), ("an unknown fault", nearly)):
            report, began = cr.check(golden, outputs), time.perf_counter()
            named = [fault.name for fault in report.diagnosis.faults]
            show(f"diagnosis, {label}, {kind}", f"{time.perf_counter() - began:.1f} s", named)


def commands():
    compile_dir(Path(cr.__file__).parent, quiet=1)  # as pip does when it installs
    with TemporaryDirectory() as folder:
        np.savez(Path(folder, "out.npz"), **library_results(cr.generate(BASE).inputs))
        for words in (["--help"], ["list"], ["gen", "--case", BASE], ["check", "out.npz"]):
            ours, floor = best(lambda w=words: command(*w, cwd=folder), lambda: python("-c", "import numpy"), runs=9)
            show(" ".join(words), f"{ours / floor:.2f} × import numpy")
    in_backend = []

    def backend(d_cmp_kv, dtype, sequence_ids, state_cache_stride_dim0, grad_enabled, **inputs):
        began = time.perf_counter()
        results = library_results(inputs | {"d_cmp_kv": d_cmp_kv})
        in_backend.append(time.perf_counter() - began)
        return results

    began = time.perf_counter()
    assert all(try_backend(backend, cr.generate(name)).status == "pass" for name in cases())
    show(
        f"run on the {len(cases())} default cases, without the backend",
        f"{time.perf_counter() - began - sum(in_backend):.1f} s",
    )


def scaling():
    def job(fields):
        golden = cr.generate("two_groups", **fields)
        results = {
            f"call{index}." * (len(golden.expected) > 1) + name: values
            for index, expected in enumerate(golden.expected)
            for name, values in expected.values.items()
        }
        assert cr.check(golden, results).passed

    def peak(fields):
        tracemalloc.start()
        job(fields)
        return (tracemalloc.get_traced_memory()[1], tracemalloc.stop())[0]

    sizes = {
        "tokens (8192, H=1024)": lambda n: {"lengths": [tokens(8192) * n]},
        "tokens (2048, c4a)": lambda n: {"lengths": [tokens(2048) * n], "hidden": 4096, "head_dim": 512},
        "sequences (512)": lambda n: {"lengths": [3] * tokens(512) * n, "start_pos": [6] * tokens(512) * n},
        "calls (100)": lambda n: {
            "calls": "/".join(f"0:{at}+1,1:{at}+1" for at in range(tokens(100) * n)),
            "grad": False,
        },
    }
    for label, fields in sizes.items():
        small, large = best(lambda f=fields: job(f(1)), lambda f=fields: job(f(10)), runs=3)
        show(
            f"ten times the {label}",
            f"{large / small:.1f} × time",
            f"{peak(fields(10)) / peak(fields(1)):.1f} × memory",
        )


def memory():
    """Needs about 10 GB of memory and 13 GB of disk."""
    save = (
        "import numpy as np; golden = np.load('golden.npz'); "
        "np.savez('out.npz', **{key[9:]: golden[key] for key in golden if key.startswith('expected.')})"
    )
    with TemporaryDirectory() as folder:
        peaks = {
            "gen": command("gen", "--case", BASE, "--set", f"lengths={tokens(131072)}", "-o", "golden.npz", cwd=folder)
        }
        python("-c", save, cwd=folder)
        peaks["check"] = command("check", "out.npz", "--golden", "golden.npz", cwd=folder)
        size = Path(folder, "golden.npz").stat().st_size
    for name, peak in peaks.items():
        show(
            f"peak memory of {name}, c4a 131072 with backward",
            f"{peak / size:.2f} × the golden",
            f"{size / 1e9:.1f} GB",
        )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (operator, verdict, commands, scaling, memory)}
    for name in sys.argv[1:] or sections:
        sections[name]()
