"""PyTorch, JAX and C++, and the examples. Each test is skipped where its stack is not installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.helpers import ROOT, everything, one_line, right_results
from support.kernels import backend

import compressor_ref as cr
from compressor_ref.testing import assert_conforms, cases

CASE = "th_bf16_coff2_linear_grad"
EXAMPLES = ROOT / "examples"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def tensors(torch):
    from compressor_ref.torch import from_numpy

    def convert(arrays, device="cpu"):
        return {k: from_numpy(v.copy(), device) if isinstance(v, np.ndarray) else v for k, v in arrays.items()}

    return convert


def devices(torch):
    return ["cpu", *([torch.accelerator.current_accelerator()] if torch.accelerator.is_available() else [])]


@pytest.mark.parametrize("case", [CASE, "normal_fp16", "serve_resume"])
def test_pytorch_results_on_every_device(torch, tensors, case):
    def on(device):
        def kernel(**inputs):
            results = tensors(backend(**inputs), device)
            return results | {"cmp_kv": results["cmp_kv"].T.contiguous().T.requires_grad_()}

        return kernel

    for device in devices(torch):
        assert_conforms(on(device), case)


def test_jax_results_on_a_second_device_and_sharded():
    pytest.importorskip("jax")
    code = f"""
import jax
from support.kernels import backend
from compressor_ref.testing import assert_conforms
everywhere = jax.sharding.NamedSharding(jax.make_mesh((2,), ("x",)), jax.sharding.PartitionSpec(None, "x"))
for place in (jax.devices()[1], everywhere):
    for case in ("{CASE}", "serve_resume"):
        assert_conforms(lambda **inputs: jax.device_put(backend(**inputs), place), case)
"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", env=os.environ | flags, check=True)


@pytest.mark.parametrize(("name", "zipped"), [("out.pt", True), ("out.npz", True), ("old.pt", False)])
def test_pt_files(cli, torch, tensors, name, zipped):
    cli("gen", "--case", CASE)
    results = tensors(right_results(cr.generate(CASE)))
    torch.save(results, name, _use_new_zipfile_serialization=zipped)
    cli("check", name)
    torch.save(results | tensors(cr.generate(CASE).inputs) | {"cmp_kv": -results["cmp_kv"]}, name)
    cli("check", name, status=1)
    torch.save(results["cmp_kv"], name)
    assert "torch.save({'cmp_kv'" in one_line(cli("check", name, status=2))
    torch.save({"cmp_kv": Path("an object")}, name)
    assert "never unpickled" in one_line(cli("check", name, status=2))


def test_a_pt_file_without_pytorch(cli, monkeypatch):
    import zipfile

    with zipfile.ZipFile("out.pt", "w") as archive:
        archive.writestr("out/data.pkl", "")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "torch is not installed" in one_line(cli("check", "out.pt", status=2))


@pytest.mark.parametrize("case", [CASE, "bsh_fp16_coff1_ring_grad"])
def test_the_stand_in(torch, tensors, case):
    from compressor_ref.torch import compressor

    golden = cr.generate(case)
    for device in devices(torch):
        inputs, expected = tensors(golden.inputs, device), tensors(everything(golden.inputs), device)
        d_cmp_kv, cache = inputs.pop("d_cmp_kv"), inputs["state_cache"]
        inputs["state_cache"] = torch.stack([cache, cache], dim=1)[:, 1]
        leaves = {name: inputs[name].requires_grad_() for name in ("x", "wkv", "wgate", "ape")}
        cmp_kv = compressor(**inputs)
        inputs["start_pos"] += 5  # as an engine does between the two passes
        cmp_kv.backward(d_cmp_kv)
        got = {"cmp_kv": cmp_kv, "state_cache_out": inputs["state_cache"]} | {
            f"d_{k}": v.grad for k, v in leaves.items()
        }
        torch.testing.assert_close(got, {name: expected[name] for name in got}, rtol=0, atol=0)


def test_the_stand_in_passes_gradcheck_without_a_cache(torch):
    from compressor_ref.torch import compressor

    torch.manual_seed(0)
    leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 7, 3), (4, 3), (4, 3), (3, 4)]
    ]
    assert torch.autograd.gradcheck(lambda x, wkv, wgate, ape: compressor(x, wkv, wgate, None, ape, 3, coff=2), leaves)


def test_the_pytorch_example(cli, torch):
    text = cli("run", f"{EXAMPLES}/torch_kernel.py:backend").stdout
    assert text.endswith(f"{len(cases())} passed, 0 failed, 0 skipped\n") and "not checked" not in text


def test_the_cpp_example(cli):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    subprocess.run(
        ["g++", "-O2", "-std=c++17", "-Wall", "-Werror", "-o", "harness", EXAMPLES / "harness.cpp"], check=True
    )
    cli("gen", "--tag", "smoke", "--format", "bin")
    for name in cases(tags="smoke"):
        subprocess.run(["./harness", f"goldens/{name}", f"results/{name}"], check=True)
    assert "not checked" not in cli("check", *Path("results").iterdir()).stdout


@pytest.mark.parametrize("name", ["numpy_kernel.py", "torch_kernel.py", "triton_kernel.py"])
def test_the_examples_do_not_use_the_reference(name):
    uses = set(re.findall(r"compressor_ref[\w.]*", (EXAMPLES / name).read_text()))
    assert uses <= {"compressor_ref.torch", "compressor_ref.torch.backend"}
