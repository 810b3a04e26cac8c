"""On the user's own tensors, a pass must still mean that the kernel is right."""

import json
import pickle

import numpy as np
import pytest
from support.awkward import NAMES, awkward
from support.helpers import BACKWARD_INPUTS, everything, failed, named, one_line, right_results, widened
from support.kernels import KERNELS, backend

import compressor_ref as cr
from compressor_ref.backend import call_backend

GRADIENTS = ("d_x", "d_wkv", "d_wgate", "d_ape")


def drawn(draw, **fields):
    inputs, rng = (
        cr.generate("two_groups", **{"hidden": 4096, "lengths": [38, 21]} | fields).inputs,
        np.random.default_rng(0),
    )
    return inputs | {
        name: draw(rng, inputs[name].shape).astype(inputs[name].dtype)
        for name in ("x", "wkv", "wgate", "ape", "d_cmp_kv")
    }


DATA = {
    "U(0,1)": lambda: drawn(lambda rng, shape: rng.uniform(0, 1, shape)),
    "U(-10,10)": lambda: drawn(lambda rng, shape: rng.uniform(-10, 10, shape)),
    "N(0,1)": lambda: drawn(lambda rng, shape: rng.normal(size=shape)),
}


@pytest.mark.parametrize("data", [*DATA, *NAMES])
def test_zeroed_or_enlarged_gradients_never_pass(data):
    golden = cr.golden_for(DATA[data]() if data in DATA else awkward(data))
    right = widened(right_results(golden))
    for results in (right, right | {"kv": None, "softmax_score": None}):
        for name in GRADIENTS:
            for factor in (0, 1.1) if right[name].any() else ():
                wrong = results[name] * np.float32(factor) if factor else np.zeros_like(results[name])
                report = cr.check(golden, results | {name: wrong}, only=name)
                assert not report.passed, (name, factor)


@pytest.mark.parametrize("data", DATA)
def test_the_kernels_saved_tensors_make_the_verdict_sharp(cli, data):
    inputs = {name: value for name, value in DATA[data]().items() if value is not None}
    golden = cr.golden_for(inputs)
    results = widened(call_backend(KERNELS["split_exp2"], golden))
    report = cr.check(golden, results, only="backward")
    assert report.passed and "within bounds, on the kernel's own saved tensors" in str(report)
    assert failed(cr.check(golden, results | {"d_x": results["d_x"] * np.float32(1.02)})) == {"d_x"}

    np.savez("out.npz", **inputs, **results | {"kv": None, "softmax_score": None})
    without = json.loads(cli("check", "out.npz", "--json", status=2).stdout)
    assert not without["passed"] and without["outputs"]["d_wgate"]["status"] == "inconclusive"
    assert "add the kernel's softmax_score and kv" in without["outputs"]["d_wgate"]["message"]
    np.savez("bad.npz", **inputs, **results | {"kv": None, "softmax_score": None, "cmp_kv": -results["cmp_kv"]})
    assert cli("check", "out.npz", "bad.npz", status=1).stdout.startswith("INCONCLUSIVE  out")


def test_a_backward_that_was_given_the_goldens_saved_tensors_passes_too():
    golden = cr.golden_for(DATA["N(0,1)"]())
    results = call_backend(KERNELS["tensor_core"], golden)
    reference = everything(golden.inputs)
    report = cr.check(golden, results | {name: reference[name] for name in GRADIENTS})
    assert report.passed and "on the golden's saved tensors" in str(report)


def test_wrong_saved_tensors_excuse_no_gradient():
    golden = cr.generate("normal_bf16")
    results = right_results(golden)
    zeros = {name: 0 * results[name] for name in ("softmax_score", *GRADIENTS)}
    assert failed(cr.check(golden, results | zeros, only="backward")) == set(GRADIENTS)


@pytest.mark.parametrize(
    ("recipe", "change", "name", "advice"),
    [
        ("tiny_shapes:bfloat16", lambda i: {"x": i["x"] * i["x"].dtype.type("nan")}, "cmp_kv", "use finite inputs"),
        ("gradient_near_1e-37:bfloat16", lambda i: {}, "d_x", "scale the inputs towards 1"),
        (
            "loss_scaling:float16",
            lambda i: {"d_cmp_kv": 0 * i["d_cmp_kv"] + 6e4, "wkv": i["wkv"] * 8},
            "d_x",
            "edge of float16",
        ),
        ("all_constant:bfloat16", lambda i: {}, "d_wgate", "inputs of mean 0 that give scores of order 1"),
    ],
)
def test_where_the_data_cannot_tell_the_report_says_what_would(recipe, change, name, advice):
    inputs = awkward(recipe)
    golden = cr.golden_for(inputs | change(inputs))
    report = cr.check(golden, right_results(golden), only=name)
    assert report.statuses[name] == "inconclusive" and not report.passed and not report.failures
    assert str(report).startswith("INCONCLUSIVE") and advice in str(report)


def test_right_shapes_with_no_valid_value_are_no_pass(cli):
    np.savez("out.npz", cmp_kv=np.full((2, 1, 512), np.nan, np.float32))
    assert cli("check", "out.npz", "--case", "bsh_c128a_bf16", "--only", "cmp_kv", status=2).stdout.startswith(
        "NOT CHECKED"
    )


@pytest.mark.parametrize("case", ["no_ape", "ring_overwrites_history", "idle_batch", "serve_ring_wraps"])
@pytest.mark.parametrize("wipes", [False, True])
def test_a_cache_that_was_saved_after_the_kernel_ran_in_place(cli, case, wipes):
    golden = cr.generate(case)
    results = right_results(golden)
    last = max((key for key in results if "state_cache" in key), key=lambda key: (len(key), key))
    if wipes:
        results[last][0] = 0
    inputs = {key: value for key, value in golden.inputs.items() if value is not None}
    np.savez("out.npz", **inputs | {"state_cache": results[last]}, **results)
    if case != "idle_batch":  # which stores nothing that could tell
        assert "it is the cache after the kernel ran in place" in one_line(cli("check", "out.npz", status=2))
        with pytest.raises(ValueError, match="give a copy that was made before"):
            cr.golden_for(inputs | {"state_cache": results[last]})
    cli("check", "out.npz", "--case", case, status=int(wipes))
    cli("gen", "--case", case)
    cli("check", "out.npz", status=int(wipes))


@pytest.mark.parametrize("fields", [{}, {"layout": "BSH", "lengths": [13, 13]}, {"dtype": "float16"}])
def test_a_backward_alone(cli, fields):
    inputs = cr.generate("two_groups", **{"lengths": [13, 10], "start_pos": [6, 21]} | fields).inputs
    results = everything(inputs)
    given = {name: inputs[name] for name in BACKWARD_INPUTS} | {name: results[name] for name in ("softmax_score", "kv")}
    gradients = {name: results[name] for name in GRADIENTS}
    np.savez("out.npz", **given, **gradients)
    text = cli("check", "out.npz").stdout
    assert "the backward alone" in text and "not checked" not in text
    np.savez("mine.npz", **given)
    cli("gen", "--inputs", "mine.npz")
    np.savez("gradients.npz", **gradients | {"d_wkv": gradients["d_wgate"]})
    assert "d_wkv            FAIL" in cli("check", "gradients.npz", status=1).stdout
    without_gate = cr.compressor_grad(**given | {"wgate": 0 * given["wgate"]})
    assert named(cr.check(cr.golden_for(given), vars(without_gate))) == ["d_x_without_gate"]


def test_with_no_ape_d_ape_is_optional_but_must_be_right():
    golden = cr.generate("train_no_ape")
    results = right_results(golden)
    assert cr.check(golden, results | {"d_ape": None}).passed
    assert cr.check(golden, results | {"d_ape": None}, only="backward").passed
    assert failed(cr.check(golden, results | {"d_ape": -results["d_ape"]})) == {"d_ape"}


@pytest.mark.parametrize("grad", [False, True])
def test_with_grad_disabled_the_saved_tensors_are_not_results(cli, grad):
    inputs = cr.generate("two_groups", grad=grad).inputs | {"grad_enabled": False}
    results = right_results(cr.generate("two_groups"))
    results = {name: results[name] for name in ("cmp_kv", "state_cache_out")} | {
        "kv": -results["kv"],
        "softmax_score": results["kv"],
    }
    assert cr.check(cr.golden_for(inputs), results).passed
    np.savez("out.npz", **inputs, **results)
    cli("check", "out.npz")
    np.savez("out.npz", **inputs | {"grad_enabled": True}, **results)
    cli("check", "out.npz", status=1)


def test_an_object_with_only_dlpack_is_an_array():
    class Foreign:
        def __init__(self, array):
            self._array = array

        def __dlpack__(self, **options):
            return self._array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self._array.__dlpack_device__()

    golden = cr.generate("normal_fp16")
    results = {name: Foreign(np.ascontiguousarray(values)) for name, values in right_results(golden).items()}
    assert cr.check(golden, results).passed


@pytest.mark.parametrize("case", ["two_groups", "serve_resume", "rope_decode"])
def test_a_report_is_plain_data(case):
    golden = cr.generate(case)
    report = cr.check(golden, call_backend(lambda **i: backend(**i | {"ape": None}), golden))
    pickled = pickle.dumps(report)
    again = pickle.loads(pickled)
    assert len(pickled) < 8000 and again == report and str(again) == str(report) and again.as_json() == report.as_json()


def test_the_size_limit_holds_for_own_inputs(cli):
    ones = {"x": np.ones((20000, 1), np.float16), **dict.fromkeys(("wkv", "wgate"), np.ones((2048, 1), np.float16))}
    np.savez("small_file.npz", **ones, cu_seqlens=[0, 20000], cmp_kv=np.ones(1))
    np.savez_compressed("packed.npz", **ones | {"x": np.zeros((2**23, 1), np.float16)}, cmp_kv=np.ones(1))
    for file in ("small_file.npz", "packed.npz"):
        for words in (["gen", "--inputs", file], ["check", file]):
            assert "over the limit of 0.01 GiB" in one_line(cli(*words, "--max-gib", "0.01", status=2))
    assert "int32 limit" in one_line(cli("gen", "--case", "two_groups", "--set", "start_pos=2147483647", status=2))
