"""The figures of docs/performance.md. Name sections to run fewer:

python benchmarks/run.py [operator job failing running commands scaling memory]
"""

import sys
from compileall import compile_dir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import workloads
from measure import TOY, command, python, ratio, scaled, show
from workloads import BASE, DECODE, PREFILL, backward, forward, serving

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.faults import FAULTS
from compressor_ref.faults.fault import NO_FAULT
from compressor_ref.faults.plant import Planter

WRONG_KERNELS = ("known_fault", "unknown_fault", "fault_in_the_backward")


def operands(inputs):
    """In float32: x, the two weights as one, and their product."""
    x, w = inputs["x"].astype(np.float32), np.concatenate([inputs["wkv"], inputs["wgate"]]).astype(np.float32)
    return x, w, x @ w.T


def against_products(label, fields):
    inputs = cr.generate(BASE, **fields).inputs
    (x, w, y), out, io = operands(inputs), forward(inputs), inputs["x"].dtype

    def with_casts(*results):
        """NumPy's own float16 casts are slow, and count as part of the floor."""
        if io == np.float16:
            _ = [inputs[name].astype(np.float32) for name in ("x", "wkv", "wgate")], [r.astype(io) for r in results]

    show(f"forward over its product, {label}", ratio(lambda: forward(inputs), lambda: (x @ w.T, with_casts())))
    if inputs["d_cmp_kv"] is not None:
        figure = ratio(lambda: backward(inputs, out), lambda: with_casts(y @ w, y.T @ x, y))
        show(f"backward over its products, {label}", figure)


def operator(_):
    for label, fields in PREFILL.items():
        against_products(label, fields)
    for label in ("c4a 4096", "c4li 8192"):
        against_products(f"{label}, float16", PREFILL[label] | {"dtype": "float16"})
    against_products("decode of 256, 24 MiB cache", DECODE)
    against_products("decode of 256, 1 GiB cache", DECODE | {"block_size": scaled(512)})


def whole_job(base, fields):
    """Making the data, the forward, the backward, the bounds and comparing."""
    results = call_backend(workloads.right, cr.generate(base, **fields))

    def work():
        assert cr.check(cr.generate(base, **fields), results).passed

    return work


def job(_):
    for label, fields in PREFILL.items():
        x, w, y = operands(cr.generate(BASE, **fields).inputs)
        figure = ratio(whole_job(BASE, fields), lambda x=x, w=w, y=y: (x @ w.T, y @ w, y.T @ x))
        show(f"the whole job over its three products, {label}", figure)


def checks(folder, name, golden, results):
    """The same check through the library, and through the command."""
    golden.save(folder / f"{name}_golden.npz")
    np.savez(folder / f"{name}.npz", **results)
    status = int(not cr.check(golden, results).passed)
    words = ("check", f"{name}.npz", "--golden", f"{name}_golden.npz")
    return lambda: str(cr.check(golden, results)), partial(command, *words, cwd=folder, status=status)


def compare_checks(label, these, those):
    show(label, *(f"{ratio(*pair)} {how}" for *pair, how in zip(these, those, ("library", "command"), strict=True)))


def in_the_cache(golden, fault):
    """As a fused kernel gives its bytes."""
    return {name: values for name, values in Planter(golden).results(fault).items() if name != "kv_rows"}


def failing(folder):
    sizes = {
        "16 tokens": {"lengths": [10, 6]},
        "16,000 tokens": {"lengths": [scaled(16000)]},
        "16,000 tokens, forward only": {"lengths": [scaled(16000)], "grad": False},
        "500 calls": serving(scaled(500)) | {"hidden": 1024, "head_dim": 128},
    }
    for label, fields in sizes.items():
        golden = cr.generate(BASE, **fields)
        passing = checks(folder, "right", golden, call_backend(workloads.right, golden))
        for name in WRONG_KERNELS[: 3 if golden.case.grad else 2]:
            wrong = checks(folder, "wrong", golden, call_backend(getattr(workloads, name), golden))
            compare_checks(f"failing over passing check, {label}, {name}", wrong, passing)

    pooled, quantized = (
        cr.generate(BASE, **sizes["16,000 tokens, forward only"], exit=each) for each in ("pooled", "quantized")
    )
    passing = checks(folder, "right", quantized, in_the_cache(quantized, NO_FAULT))
    wrong = checks(folder, "wrong", quantized, in_the_cache(quantized, FAULTS["scale_floored"]))
    compare_checks("failing over passing check, 16,000 tokens, quantised", wrong, passing)
    plain = checks(folder, "pooled", pooled, call_backend(workloads.right, pooled))
    compare_checks("quantised over pooled check, 16,000 tokens", passing, plain)


def running(_):
    def run(kernel, *words, status=0):
        chosen = ("--case", "two_groups") if TOY else words
        return partial(command, "run", f"workloads.py:{kernel}", *chosen, cwd=Path(__file__).parent, status=status)

    for name in WRONG_KERNELS:
        show(f"failing over passing run of the default set, {name}", ratio(run(name, status=1), run("right"), runs=3))
    for label, words in {"the default set": (), "the large cases": ("--tag", "large")}.items():
        figure = ratio(run("right", *words), run("right", *words, "--in-process"), runs=3)
        show(f"run through the worker over --in-process, {label}", figure)


def commands(folder):
    np.savez(folder / "out.npz", **call_backend(workloads.right, cr.generate(BASE)))
    for words in (["--help"], ["list"], ["gen", "--case", BASE], ["check", "out.npz"]):
        figure = ratio(partial(command, *words, cwd=folder), partial(python, "-c", "import numpy"), runs=9)
        show(f"{' '.join(words)}, over importing NumPy", figure)


def many_results(folder, count):
    (folder / "goldens").mkdir(parents=True)
    for seed in range(count):
        golden = cr.generate("two_groups", hidden=32, head_dim=8, seed=seed)
        golden.save(folder / "goldens" / f"{golden.name}.npz")
        np.savez(folder / f"out_{golden.name}.npz", **call_backend(workloads.right, golden))
    return partial(command, "check", *(path.name for path in folder.glob("out_*")), cwd=folder)


def scaling(folder):
    sizes = {
        "tokens, from 8192 at H=1024": lambda n: {"lengths": [scaled(8192) * n]},
        "tokens, from 2048 of c4a": lambda n: {"lengths": [scaled(2048) * n], "hidden": 4096, "head_dim": 512},
        "sequences, from 512": lambda n: {"lengths": [3] * scaled(512) * n, "start_pos": [6] * scaled(512) * n},
        "calls, from 100": lambda n: serving(scaled(100) * n),
    }
    for label, fields in sizes.items():
        show(f"ten times the {label}", ratio(*(whole_job("two_groups", fields(n)) for n in (10, 1)), runs=3))
    works = [many_results(folder / str(n), scaled(110) * n) for n in (10, 1)]
    show("ten times the results and goldens, from 110", ratio(*works, runs=3))

    def gen(n):
        calls = serving(scaled(50) * n, prefill=scaled(512) * n)["calls"]
        return partial(
            command, "gen", "--case", "serve_resume", "--set", f"calls={calls}", "-o", f"{n}.npz", cwd=folder
        )

    time = ratio(gen(10), gen(1), runs=3)
    large, small = ((folder / f"{n}.npz").stat().st_size for n in (10, 1))
    show("ten times a serving golden, from 512 tokens and 50 steps", f"{time} time", f"{large / small:.2f} size")


def memory(folder):
    """Needs about 10 GB of memory and 13 GB of disk."""
    save = (
        "import numpy as np; golden = np.load('golden.npz'); "
        "np.savez('out.npz', **{key[9:]: golden[key] for key in golden if key.startswith('expected.')})"
    )
    peaks = {
        "gen": command("gen", "--case", BASE, "--set", f"lengths={scaled(131072)}", "-o", "golden.npz", cwd=folder)
    }
    python("-c", save, cwd=folder)
    peaks["check"] = command("check", "out.npz", "--golden", "golden.npz", cwd=folder)
    size = (folder / "golden.npz").stat().st_size
    for name, peak in peaks.items():
        show(f"peak memory of {name} over the golden's {size / 1e9:.1f} GB, c4a 131072", f"{peak / size:.2f}")


if __name__ == "__main__":
    compile_dir(Path(cr.__file__).parent, quiet=1)  # as pip does when it installs
    sections = {each.__name__: each for each in (operator, job, failing, running, commands, scaling, memory)}
    for name in sys.argv[1:] or sections:
        with TemporaryDirectory() as scratch:
            sections[name](Path(scratch))
