"""Goldens in every format, and results as they really get saved."""

import io
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import zipfile
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy
from safetensors.numpy import load_file, save_file
from support.fused import FUSED
from support.helpers import ROOT, command, one_line, planted, right_results, widened
from support.kernels import backend

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.formats import writing
from compressor_ref.formats.golden_file import WRITERS
from compressor_ref.formats.reading import open_tensors

CASE = "th_bf16_coff2_linear_grad"
PINNED = sorted((ROOT / "goldens").glob("v[12]/*"))
assert len(PINNED) == 10


@pytest.fixture
def results(cli):
    cli("gen", "--case", CASE)
    return right_results(cr.generate(CASE))


def statuses(result):
    return {name: each["status"] for name, each in json.loads(result.stdout)["outputs"].items()}


def test_the_main_job_with_nothing_but_np_load(cli):
    assert "cmp_kv bfloat16 [4, 512]" in cli("gen", "--case", "th_c4a_bf16").stdout
    file = dict(np.load("goldens/th_c4a_bf16.npz"))
    assert all(values.dtype.kind in "fiub" for values in file.values())
    assert file["x"].dtype == np.float32 and "seqused" not in file
    assert json.loads(file["meta"].tobytes())["format_version"] == 2
    np.savez("out.npz", **widened(backend(**file, seqused=None, start_pos=None, dtype="bfloat16", grad_enabled=True)))
    assert cli("check", "out.npz").stdout.startswith("PASS  th_c4a_bf16 (goldens/th_c4a_bf16.npz)")


@pytest.mark.parametrize("path", PINNED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_pinned_goldens_open_whole(path, tmp_path):
    golden = cr.load(path)
    with open_tensors(path) as tensors:
        stored = {key: each.read() for key, each in tensors.items()}
    for key, value in golden.inputs.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_array_equal(value.astype(stored[key].dtype), stored[key])
    expected = {
        key.replace("expected.", ""): each for key, each in stored.items() if "expected." in key and "stored" not in key
    }
    only = {key.rpartition(".")[2] for key in expected}
    assert cr.check(golden, expected, only=only).passed
    if not golden.calls[0].backward_alone:
        report = cr.check(golden, call_backend(FUSED["like_vllm"], golden))
        assert set(report.statuses.values()) == {"pass"} and not report.unjudged
        assert not cr.check(golden, planted(golden, "ape_in_bfloat16")).passed
    golden.save(tmp_path / "again.npz")
    assert_same(cr.load(tmp_path / "again.npz").expected, golden.expected)


@pytest.mark.parametrize(("key", "problem"), [("expected.d_wkv", "is damaged"), ("expected.kv", "is missing")])
def test_damage_to_a_version_1_golden_is_noticed(cli, key, problem):
    file = dict(np.load(ROOT / "goldens/v1/linear_backward.npz"))
    np.savez(
        "old.npz",
        **{name: -each if name == key else each for name, each in file.items() if name != key or "damaged" in problem},
    )
    assert f"{key} of old.npz {problem}" in one_line(cli("check", "out.npz", "--golden", "old.npz", status=2))


def assert_same(one, other):
    """Every field, down to the bits of every array."""
    if is_dataclass(one):
        one, other = ({field.name: getattr(each, field.name) for field in fields(each)} for each in (one, other))
    assert type(one) is type(other)
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        one, other = list(one.values()), [other[key] for key in one]
    if isinstance(one, list | tuple):
        for each in zip(one, other, strict=True):
            assert_same(*each)
    elif isinstance(one, np.ndarray):
        assert (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    else:
        assert one == other


@pytest.mark.parametrize("format", ["npz", "safetensors", "bin"])
@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("normal_fp16", {}),
        ("th_bf16_coff1_ring_grad", {"data": "normal"}),
        ("serve_continuous_ring", {"data": "normal", "grad": True}),
        ("bsh_empty_batch", {"hidden": 8}),
        ("projected_io", {}),
        ("projected_rope", {}),
        ("ring_last_rollback", {}),
        ("hifloat8_decode_ring", {}),
        ("mxfp4_68_calls", {}),
        ("nvfp4_288_edges", {}),
    ],
)
def test_every_field_of_a_golden_survives_every_format(cli, case, changes, format):
    golden = cr.generate(case, **changes)
    cli(
        "gen", "--case", case, "--format", format.upper(), *(f"--set={name}={value}" for name, value in changes.items())
    )
    (path,) = Path("goldens").iterdir()
    loaded = cr.load(path)
    assert_same(replace(loaded, path=None), golden)
    assert list(loaded.inputs) == list(golden.inputs)
    np.savez("out.npz", **call_backend(replace(FUSED["like_vllm"], ring_stores_all=True), golden))
    assert cli("check", "out.npz").stdout == cli("check", "out.npz", "--golden", path).stdout


@pytest.mark.parametrize("format", ["npz", "safetensors", "bin"])
def test_damage_to_any_member_of_a_golden_is_status_2(cli, format):
    golden = cr.generate("th_bf16_coff1_ring_grad", hidden=4, head_dim=2, data="normal")
    golden.save("golden", format)
    np.savez("out.npz", **right_results(golden))
    with open_tensors(Path("golden")) as tensors:
        members = {key: each.read().copy() for key, each in tensors.items()}
    meta = json.loads(members.pop("meta").tobytes())
    meta.pop("tensors", None)
    damaged = [
        (members, meta | {key: value}) for key, value in {"dtype": "float16", "case": "other", "fields": None}.items()
    ]
    for key, values in members.items():
        flipped = values.copy()
        flipped.reshape(-1).view(np.uint8)[0] ^= 1
        damaged += [(members | {key: flipped}, meta), ({name: members[name] for name in members if name != key}, meta)]
    for number, (tensors, described) in enumerate([(members, meta), *damaged]):
        WRITERS[format](Path(f"{number}"), tensors, described)
        cli("check", "out.npz", "--golden", number, status=2 if number else 0)


def test_a_serving_golden_grows_as_the_scenario_does(tmp_path):
    sizes = []
    for steps in (10, 100):
        calls = f"0:0+{40 * steps}/" + "/".join(f"0:{40 * steps + step}+1" for step in range(steps))
        cr.generate("serve_resume", calls=calls, hidden=64, head_dim=8).save(tmp_path / "golden.npz")
        sizes.append((tmp_path / "golden.npz").stat().st_size)
    assert sizes[1] <= 11 * sizes[0]


def test_the_caches_of_several_calls_follow_from_the_stored_rows(cli):
    cli("gen", "--case", "serve_ring_overwrite")
    file, results = np.load("goldens/serve_ring_overwrite.npz"), right_results(cr.generate("serve_ring_overwrite"))
    cache = file["state_cache"]
    for call in range(4):
        cache[tuple(file[f"call{call}.expected.stored_at"].T)] = file[f"call{call}.expected.stored_rows"]
        np.testing.assert_array_equal(cache, results[f"call{call}.state_cache_out"])


def test_exports_carry_true_bfloat16(cli):
    x = cr.generate("two_groups").inputs["x"]
    cli("gen", "--case", "two_groups", "-o", "one.safetensors")
    cli("gen", "--case", "two_groups", "--format", "bin", "-o", "raw")
    assert load_file("one.safetensors")["x"].dtype == x.dtype
    assert Path("raw/x.bin").read_bytes() == x.tobytes()
    assert json.loads(Path("raw/manifest.json").read_text())["tensors"]["x"] == {
        "dtype": "bfloat16",
        "shape": [8, 1024],
    }


def _each(change, only=None):
    return lambda results: np.savez(
        "out",
        **{name: change(values) if only is None or only(name, values) else values for name, values in results.items()},
    )


def _is_io(name, values):
    return values.itemsize == 2


def _by_row(name, values):
    return name in ("cmp_kv", "softmax_score", "kv")


def _folder(write):
    def save(results):
        Path("out.d").mkdir()
        Path("out.d/run.log").write_text("ignored")
        for name, values in results.items():
            write(f"out.d/{name}", values)

    return save


def _cann_name(name):
    first, *rest = name.removesuffix("_out").split("_")
    return first + "".join(word.capitalize() for word in rest) + "Out"


SAVERS = {
    "V2": _each(lambda values: values),
    "compressed": lambda results: np.savez_compressed("out", **results),
    "safetensors": lambda results: save_file(
        {k: np.ascontiguousarray(v) for k, v in results.items()}, "out.safetensors"
    ),
    "npy folder": _folder(np.save),
    "bin folder": _folder(lambda path, values: values.tofile(f"{path}.bin")),
    "widened bin folder": _folder(lambda path, values: values.astype(np.float32).tofile(f"{path}.bin")),
    "bin folder with inputs": lambda results: _folder(lambda path, values: values.tofile(f"{path}.bin"))(
        results | {"x": results["d_x"], "state_cache": results["kv"]}
    ),
    "uint16": _each(lambda values: values.view(np.uint16), _is_io),
    "int16": _each(lambda values: values.view(np.int16), _is_io),
    "big-endian bits": _each(lambda values: values.view(np.uint16).astype(">u2"), _is_io),
    "float32": _each(lambda values: values.astype(np.float32)),
    "big-endian float64": _each(lambda values: values.astype(float).astype(">f8")),
    "fortran": _each(np.asfortranarray),
    "flat": _each(np.ravel),
    "merged": _each(lambda values: values.reshape(-1, values.shape[-1])),
    "trimmed": _each(lambda values: values[:7], _by_row),
    "trimmed and flat": _each(lambda values: values[:7].ravel(), _by_row),
    "capitals": lambda results: np.savez("out", **{name.upper(): values for name, values in results.items()}),
    "cann names": lambda results: np.savez("out", **{_cann_name(name): values for name, values in results.items()}),
    "state_cache": lambda results: np.savez("out", **{k.removesuffix("_out"): v for k, v in results.items()}),
    "with inputs and None": lambda results: np.savez(
        "out", **cr.generate(CASE, ape=True).inputs, **results, norm_weight=None
    ),
    "with the whole golden": lambda results: np.savez("out", **np.load(f"goldens/{CASE}.npz"), **results),
}


@pytest.mark.parametrize("how", SAVERS)
@pytest.mark.parametrize("wrong", [False, True])
def test_any_way_of_saving_gives_the_same_verdict(cli, results, how, wrong):
    results["cmp_kv"][3, 100] += wrong
    SAVERS[how](results)
    (path,) = Path().glob("out.*")
    expected = dict.fromkeys(results, "pass") | {"cmp_kv": "fail" if wrong else "pass"}
    assert statuses(cli("check", path, "--json", status=int(wrong))) == expected


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_bin_whose_size_has_two_readings(cli, trimmed):
    cli("gen", "--case", "packed_aligned")
    cmp_kv = right_results(cr.generate("packed_aligned"))["cmp_kv"]
    Path("out").mkdir()
    (cmp_kv[:2].astype(np.float32) if trimmed else cmp_kv).tofile("out/cmp_kv.bin")
    cli("check", "out", "--only", "cmp_kv")


def _huge_header(results):
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 128)})
    with zipfile.ZipFile("out.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cmp_kv.npy", header.getvalue() + bytes(64))


def _damaged(damage):
    def save(results):
        np.savez("out.npz", **results)
        Path("out.npz").write_bytes(damage(Path("out.npz").read_bytes()))

    return save


def _other_zip(results):
    with zipfile.ZipFile("out.npz", "w") as archive:
        archive.writestr("word/document.xml", "<w/>")


def _cut_safetensors(results):
    save_file({"cmp_kv": results["cmp_kv"]}, "out.npz")
    Path("out.npz").write_bytes(Path("out.npz").read_bytes()[:-9])


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


UNUSABLE = {
    "missing": (lambda results: None, "No such file"),
    "empty": (lambda results: Path("out.npz").touch(), "is empty"),
    "text": (lambda results: Path("out.npz").write_text("cmp_kv,0.5,0.25\n"), "not an .npz"),
    "json": (lambda results: Path("out.npz").write_text('{"cmp_kv": [1]}'), "not an .npz"),
    "truncated": (_damaged(lambda data: data[: len(data) // 2]), "truncated or damaged"),
    "flipped bit": (_damaged(lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:]), "truncated or damaged"),
    "cut safetensors": (_cut_safetensors, "truncated or damaged"),
    "another zip": (_other_zip, "not an .npz"),
    "impossible size": (_huge_header, "header claims float32 [1099511627776, 128]"),
    "unnamed": (lambda results: np.savez("out", results["cmp_kv"]), "np.savez(path, cmp_kv=cmp_kv"),
    "dictionary": (lambda results: np.savez("out", {"cmp_kv": Trap()}), "np.savez(path, **results)"),
    "pickle": (lambda results: Path("out.npz").write_bytes(pickle.dumps(Trap())), "np.savez(path, **results)"),
    "unknown key": (lambda results: np.savez("out", cmp_k=results["cmp_kv"]), "did you mean 'cmp_kv'"),
    "twice": (lambda results: np.savez("out", cmp_kv=[1], cmpKvOut=[2]), "both mean cmp_kv"),
    "no member": (lambda results: np.savez("out"), "nothing to check"),
    "some inputs": (lambda results: np.savez("out", x=results["d_x"], **results), "wkv is missing"),
    "other shapes": (lambda results: np.savez("out", cmp_kv=np.ones(3)), "no golden has the shapes"),
}


@pytest.mark.parametrize("how", UNUSABLE)
def test_an_unusable_result_gets_one_line(cli, results, how):
    save, cause = UNUSABLE[how]
    save(results)
    line = one_line(cli("check", "out.npz", status=2))
    assert cause in line and "out.npz" in line
    assert not Path("unpickled").exists()


def test_results_written_into_the_exported_folder(cli):
    cli("gen", "--case", CASE, "--format", "bin", "-o", "raw")
    for name, values in right_results(cr.generate(CASE)).items():
        values.tofile(f"raw/{name}.bin")
    assert cli("check", "raw").stdout.startswith(f"PASS  {CASE} ")


def test_a_bin_of_the_wrong_size(cli, results):
    Path("out").mkdir()
    results["cmp_kv"][:5].tofile("out/cmp_kv.bin")
    for options in ([], ["--case", CASE]):
        line = one_line(cli("check", "out", *options, status=2))
        assert "cmp_kv.bin has 1280 bytes, but bfloat16 [10, 128] takes 2560" in line and "fwrite" in line


def test_a_golden_never_passes_as_its_own_result(cli, results):
    assert "is a golden, not a result" in one_line(cli("check", f"goldens/{CASE}.npz", status=2))


def test_a_result_is_not_a_golden(cli, results):
    np.savez("out.npz", **results)
    assert "is not a golden" in one_line(cli("check", "out.npz", "--golden", "out.npz", status=2))


def _newer(file):
    file["meta"] = np.frombuffer(json.dumps({"format_version": 3}).encode(), np.uint8)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda file: file["x"].__setitem__((0, 0), 0.1), "no longer match its hash"),
        (lambda file: file.pop("ape"), "no longer match its hash"),
        (lambda file: file.update(cmp_ratio=np.array(2)), "no longer match its hash"),
        (lambda file: file.pop("expected.d_x"), "expected values, bounds or meta"),
        (_newer, "has format version 3, and this release reads up to 2"),
    ],
)
def test_an_altered_golden_is_refused(cli, results, edit, reason):
    file = dict(np.load(f"goldens/{CASE}.npz"))
    edit(file)
    np.savez(f"goldens/{CASE}.npz", **file)
    np.savez("out.npz", **results)
    for options in ([], ["--case", CASE], ["--golden", f"goldens/{CASE}.npz"]):
        assert reason in one_line(cli("check", "out.npz", *options, status=2))


def test_finding_the_golden(cli, results):
    np.savez("out.npz", **results)
    cli("gen", "--case", "two_groups")
    cli("gen", "--case", CASE, "--format", "safetensors")
    cli("check", "out.npz")

    variant = cli("gen", "--case", CASE, "--set", "seed=1").stdout.split()[1]
    line = one_line(cli("check", "out.npz", status=2))
    assert f"goldens/{CASE}.npz" in line and variant in line
    np.savez(f"out_{CASE.upper()}_v2.npz", **results)
    cli("check", f"out_{CASE.upper()}_v2.npz")
    np.savez(f"{Path(variant).stem}_out.npz", **results)
    assert variant in cli("check", f"{Path(variant).stem}_out.npz", status=1).stdout
    assert variant in cli("check", "out.npz", "--case", Path(variant).stem, status=1).stdout
    assert variant in cli("check", "out.npz", "--case", CASE, "--set", "seed=1", status=1).stdout


def test_a_damaged_golden_on_the_shelf_blocks_only_a_failure(cli, results):
    Path("goldens/other.npz").write_bytes(b"PK")
    np.savez("out.npz", **results)
    cli("check", "out.npz")
    np.savez("out.npz", **right_results(cr.generate(CASE, seed=1)))
    assert "goldens/other.npz is truncated" in one_line(cli("check", "out.npz", status=2))


def test_a_wrong_shape_fails_once_the_golden_is_known(cli, results):
    np.savez(f"{CASE}.npz", **results | {"cmp_kv": results["cmp_kv"].T})
    assert "has shape [128, 10]" in cli("check", f"{CASE}.npz", status=1).stdout


def test_a_case_needs_no_stored_golden(cli):
    np.savez("out.npz", **right_results(cr.generate(CASE)))
    assert "there is no golden" in one_line(cli("check", "out.npz", status=2))
    cli("check", "out.npz", "--case", CASE.upper())
    assert "--dtype is fp16" in one_line(cli("check", "out.npz", "--case", CASE, "--dtype", "fp16", status=2))


def test_own_inputs_win_over_the_shelf_and_clash_with_a_named_golden(cli, results):
    other = cr.generate(CASE, seed=1)
    np.savez("out.npz", **other.inputs, **right_results(other))
    cli("check", "out.npz")
    assert "holds its own x, which differs" in one_line(cli("check", "out.npz", "--case", CASE, status=2))


@pytest.mark.parametrize(
    "name",
    [
        "x",
        "wgate",
        "ape",
        "d_cmp_kv",
        "state_cache",
        "state_block_table",
        "cu_seqlens",
        "seqused",
        "start_pos",
        "cmp_ratio",
    ],
)
def test_each_own_input_is_compared_with_a_named_goldens(cli, results, name):
    inputs = cr.generate(CASE).inputs
    np.savez("out.npz", **inputs | {name: inputs[name] + np.ones((), np.asarray(inputs[name]).dtype)}, **results)
    assert f"holds its own {name}, which differs" in one_line(cli("check", "out.npz", "--case", CASE, status=2))


def test_a_result_that_names_a_golden_is_judged_by_it_or_refused(cli, results):
    cli("gen", "--case", "no_ape")
    np.savez("out_no_ape.npz", **results)
    assert "FAIL  no_ape" in cli("check", "out_no_ape.npz", status=1).stdout
    for name in ("th_c4a_bf16", f"{CASE}-0123abcd", f"{CASE}@c4a"):
        np.savez(f"out_{name}.npz", **results)
        assert f"is named for {name}, which has no golden" in one_line(cli("check", f"out_{name}.npz", status=2))
    np.savez("out.npz", meta=np.load("goldens/no_ape.npz")["meta"], **results)
    assert "FAIL  no_ape" in cli("check", "out.npz", status=1).stdout
    assert "that of a golden of no_ape" in one_line(cli("check", "out.npz", "--case", CASE, status=2))
    Path("goldens/no_ape.npz").unlink()
    assert "which is not in ./goldens" in one_line(cli("check", "out.npz", status=2))


def test_many_goldens_do_not_exhaust_the_open_files(cli):
    for size in range(1, 81):
        golden = cr.generate("stored_only", hidden=1, head_dim=size)
        golden.save(f"goldens/{golden.name}.npz")
        np.savez(f"out{size}.npz", **right_results(golden))
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))}
    subprocess.run(command("check", *Path().glob("out*")), check=True, capture_output=True, **few_files)


def test_widened_inputs_take_their_dtype_from_the_golden_that_they_came_from(cli, results):
    file = np.load(f"goldens/{CASE}.npz")
    inputs = {key: file[key] for key in file if key in cr.generate(CASE).inputs}
    unrounded = {name: file[f"expected.{name}"] for name in results}
    np.savez("out.npz", **inputs, **unrounded)
    assert cli("check", "out.npz").stdout.startswith(f"PASS  {CASE} (goldens/")
    np.savez("out.npz", **inputs | {"x": -inputs["x"]}, **unrounded)
    assert "--dtype bfloat16" in one_line(cli("check", "out.npz", status=2))


@pytest.mark.parametrize("grad", [False, True])
def test_a_forgotten_scalar_is_named(cli, grad):
    golden = cr.generate(CASE, grad=grad)
    np.savez("out.npz", **golden.inputs | {"coff": None}, **right_results(golden))
    assert "does not give coff, so coff=1 was assumed" in one_line(cli("check", "out.npz", status=2))


@pytest.mark.parametrize(
    ("old", "new"), [('"shape": [8, 1024]', '"shape": [8.0, 1024]'), ('"TH"', '"HT"'), ("}}", "}")]
)
def test_an_edited_manifest(cli, old, new):
    cli("gen", "--case", "two_groups", "--format", "bin", "-o", "raw")
    manifest = Path("raw/manifest.json")
    manifest.write_text(manifest.read_text().replace(old, new))
    assert "damaged" in one_line(cli("check", "out.npz", "--golden", "raw", status=2))


def test_a_stored_golden_redoes_no_matrix_product(cli, results, monkeypatch):
    np.savez("out.npz", **results)
    monkeypatch.setattr("compressor_ref.operator.call.Call.parameters", None)
    cli("check", "out.npz")


def test_many_results_end_with_a_table(cli, results):
    np.savez("good.npz", **results)
    np.savez("bad.npz", cmp_kv=-results["cmp_kv"], state_cache=results["state_cache_out"])
    table = [line.split() for line in cli("check", "good.npz", "bad.npz", status=1).stdout.splitlines()[-3:]]
    assert table[0][:4] == ["case", "cmp_kv", "state_cache_out", "softmax_score"]
    assert table[2][:4] == [CASE, "FAIL", "pass", "-"]
    lines = cli("check", "none.npz", "good.npz", "--json", status=2).stdout.splitlines()
    assert [json.loads(line)["passed"] for line in lines] == [False, True]


def test_plot_marks_the_wrong_place(cli, results):
    from matplotlib.image import imread

    def red_columns():
        picture = imread("errors.png")
        picture = picture[:, : int(0.85 * picture.shape[1])]  # without the colour bar
        return np.flatnonzero((picture[..., 0] - picture[..., 2] > 0.25).any(axis=0)) / picture.shape[1]

    np.savez("out.npz", **results)
    cli("check", "out.npz", "--plot", "errors.png")
    assert not red_columns().size
    results["cmp_kv"][3, :16] += 1
    np.savez("out.npz", **results)
    cli("check", "out.npz", "--plot", "errors.png", status=1)
    assert red_columns().size and red_columns().max() < 0.25


@pytest.mark.parametrize("format", ["npz", "safetensors", "bin"])
def test_a_full_disk_leaves_the_old_golden(cli, format):
    cli("gen", "--case", "two_groups", "--format", format, "-o", "keep/golden")
    limited = subprocess.run(
        [sys.executable, ROOT / "cli.py", "gen", "--case", CASE, "--format", format, "-o", "keep/golden"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert limited.returncode == 2 and "cannot write keep/golden" in one_line(limited)
    assert [path.name for path in Path("keep").iterdir()] == ["golden"] and cr.load("keep/golden").name == "two_groups"


@pytest.mark.parametrize("format", ["npz", "bin"])
def test_ctrl_c_leaves_nothing(cli, monkeypatch, format):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(writing, "little_endian_pieces", interrupt)
    cli("gen", "--case", "two_groups", "--format", format, status=130)
    assert not list(Path("goldens").iterdir())


def test_gen_destroys_nothing_of_the_users(cli):
    cli("gen", "--case", "two_groups", "--format", "bin", "-o", "raw")
    cli("gen", "--case", "stored_only", "--format", "bin", "-o", "raw")
    assert not Path("raw/d_cmp_kv.bin").exists()
    Path("raw/cmp_kv.bin").write_bytes(b"mine")
    assert "holds cmp_kv.bin" in one_line(cli("gen", "--case", "two_groups", "--format", "bin", "-o", "raw", status=2))
    np.savez("mine.npz", **cr.generate("two_groups").inputs)
    assert "its own source" in one_line(cli("gen", "--inputs", "mine.npz", "-o", "./mine.npz", status=2))
    assert "cannot write" in one_line(
        cli("gen", "--case", "two_groups", "--format", "bin", "-o", "mine.npz/x", status=2)
    )


def test_gen_replaces_nothing_but_a_golden(cli, monkeypatch):
    cli("gen", "--case", "two_groups", "-o", "golden.npz")
    np.savez("mine.npz", precious=np.arange(3))
    np.savez("with_results.npz", **np.load("golden.npz"), cmp_kv=np.ones(3))
    Path("notes.txt").write_text("mine")
    for name in ("mine.npz", "with_results.npz", "notes.txt"):
        before = Path(name).read_bytes()
        assert "move it first" in one_line(cli("gen", "--case", "no_ape", "-o", name, status=2))
        assert Path(name).read_bytes() == before
    Path("empty.npz").touch()
    for name in ("golden.npz", "empty.npz"):
        cli("gen", "--case", "no_ape", "-o", name)
    assert "move it first" in one_line(cli("gen", "--case", "no_ape", "--format", "bin", "-o", ".", status=2))
    Path("here").mkdir()
    monkeypatch.chdir("here")
    for case in ("two_groups", "no_ape"):
        cli("gen", "--case", case, "--format", "bin", "-o", ".")
        assert cr.load(".").name == case


def test_a_golden_is_on_the_disk_before_it_replaces_another(cli, monkeypatch):
    cli("gen", "--case", "two_groups", "-o", "golden.npz")
    when_synced = []
    monkeypatch.setattr(os, "fsync", lambda _: when_synced.append(cr.load("golden.npz").name))
    cli("gen", "--case", "no_ape", "-o", "golden.npz")
    assert when_synced == ["two_groups"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_gen_leaves_nothing_for_long(tmp_path, number):
    stalls = "import os, time; os.fsync = lambda _: (print(flush=True), time.sleep(60)); "
    python, flag, code, *words = command("gen", "--case", "two_groups")
    with subprocess.Popen([python, flag, stalls + code, *words], cwd=tmp_path, stdout=subprocess.PIPE) as stalled:
        stalled.stdout.readline()
        subprocess.run(command("gen", "--case", "no_ape"), cwd=tmp_path, check=True)
        assert len(list(tmp_path.glob("goldens/.partial*"))) == 1  # a live draft is left alone
        stalled.send_signal(number)
    if number == signal.SIGKILL:
        subprocess.run(command("gen", "--case", "no_ape"), cwd=tmp_path, check=True)
    assert [path.name for path in (tmp_path / "goldens").iterdir()] == ["no_ape.npz"]


def test_odd_paths_and_inputs_get_one_line(cli, monkeypatch):
    Path("loop").symlink_to("loop")
    for path in ("loop", "a" * 300 + ".npz", "~nobody_at_all/x.npz", "/dev/null"):
        assert path in one_line(cli("gen", "--case", "two_groups", "-o", path, status=2))
    np.savez("ids.npz", **cr.generate("no_ape").inputs, sequence_ids=np.array(["req-a", "req-b"]))
    assert "sequence_ids has dtype" in one_line(cli("gen", "--inputs", "ids.npz", status=2))

    def forbidden(path):
        raise PermissionError(13, "Permission denied", str(path))

    Path("locked").mkdir()
    monkeypatch.setattr(Path, "iterdir", forbidden)  # since root may read any folder
    for words in (["check", "locked"], ["gen", "--case", "no_ape", "--format", "bin", "-o", "locked"]):
        assert "locked: Permission denied" in one_line(cli(*words, status=2))


@pytest.mark.parametrize("encoding", ["gbk", "cp1252", "ascii"])
def test_list_on_a_console_that_lacks_some_signs(encoding):
    done = subprocess.run(
        command("list"), env=os.environ | {"PYTHONIOENCODING": encoding}, capture_output=True, check=True
    )
    assert b"ring_smallest" in done.stdout and not done.stderr


def test_output_that_cannot_be_written_is_status_2():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command("list"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "No space left" in one_line(done)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "say what to write"),
        (["--case", "th_c4a_bf61"], "did you mean 'th_c4a_bf16'"),
        (["--case", "two_groups", "--set", "hidden"], "KEY=VALUE"),
        (["--case", "two_groups", "--set", "seed=1", "--set", "SEED=2"], "twice"),
        (["--case", "two_groups", "--format", "bin", "-o", "a.npz"], "but the format is bin"),
        (["--case", "two_groups", "--max-gib", "0.001"], "over the limit of 0.001 GiB"),
        (["--tag", "smoke", "-o", "a.npz"], "must be a folder"),
    ],
)
def test_bad_options_of_gen(cli, words, cause):
    assert cause in one_line(cli("gen", *words, status=2))
    assert not list(Path().iterdir())
