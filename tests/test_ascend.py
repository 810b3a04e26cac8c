"""Ascend's devices, CANN's acceptance rules, and its files in and out."""

import ast
import csv
import io
import json
import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import openpyxl
import pytest
from support.helpers import failed, one_line, right_results, widened
from support.kernels import HIFLOAT8, KERNELS, Kernel

import compressor_ref as cr
from compressor_ref.backend import call_backend
from compressor_ref.cases.selection import find
from compressor_ref.spec import hifloat8
from compressor_ref.testing import assert_conforms, cases
from compressor_ref.verdict.cann import three_way_ratios

SAMPLES = Path(__file__).with_name("vectors") / "ascend"
PYTEST, ACLNN, E2E = (SAMPLES / f"{name}_cases.csv" for name in ("pytest", "ttk_aclnn", "ttk_e2e"))


class TestTargets:
    def test_the_950_gets_rings_that_hold_a_whole_call_and_no_spare_tokens(self):
        chosen = [find(name).case for name in cases(target="950")]
        rings = [case for case in chosen if case.cache_mode == 2]
        assert len(rings) > 20 and not any(case.spare_tokens or case.shared_prefix for case in chosen)
        for case in rings:
            longest = max(length for step in case.steps for length in step.lengths)
            assert longest + case.coff * case.cmp_ratio - 1 <= case.block_size <= 1024

    def test_a_kernel_that_stores_before_it_reads_passes_the_950s_rings(self):
        def stores_first(**inputs):
            KERNELS["blas"](**inputs)
            return KERNELS["blas"](**inputs)

        for name in cases("*ring*", exclude="ring_last", target="950"):
            assert_conforms(stores_first, name)
        with pytest.raises(AssertionError, match="store_before_read"):
            assert_conforms(stores_first, "ring_overwrites_history")

    def test_the_a3_has_a_backward_strides_and_rings_without_overlap(self):
        names = cases(target="A3")
        assert {"th_c4a_bf16", "strided_cache", "th_bf16_coff1_ring_grad@a3"} <= set(names)
        for case in (find(name).case for name in names):
            assert 128 % case.cmp_ratio == 0
            assert case.cache_mode == 1 or (case.coff, case.ring_policy) == (1, "last")

    def test_the_960_needs_ape_and_only_the_a3_lacks_hifloat8(self):
        assert "no_ape" in cases(target="950") and "no_ape" not in cases(target="960")
        assert cases(tags="hifloat8", target="960") and "v2_prefill" in cases(tags="v2", target="a3")
        with pytest.raises(ValueError, match="no case matches"):
            cases(tags="hifloat8", target="a3")

    def test_an_adapted_case_has_a_name_of_its_own(self, cli):
        assert "wrote goldens/ring_smallest@950.npz" in cli("gen", "--case", "ring_smallest", "--target", "950").stdout
        np.savez("out.npz", **right_results(cr.generate("ring_smallest@950")))
        cli("check", "out.npz")
        cli("check", "out.npz", "--case", "ring_smallest", "--target", "950")
        cli("gen", "--case", "ring_smallest", "--target", "950", "--set", "block_size=7", status=2)


class TestTwoWay:
    """The forward's pytest."""

    @pytest.fixture
    def golden(self):
        return cr.generate("th_bf16_coff2_linear")

    def test_it_passes_a_few_outliers_even_nan(self, golden):
        results = widened(right_results(golden))
        results["cmp_kv"][0, :4] = 9, 9, np.inf, np.nan  # 4 of 896 are within its 0.5%
        report = cr.check(golden, results, rule="cann")
        assert report.passed and "by CANN's rule" in str(report) and not cr.check(golden, results).passed
        results["cmp_kv"][0, 4] = 9
        assert failed(cr.check(golden, results, rule="cann")) == {"cmp_kv"}

    @pytest.mark.parametrize(("dtype", "rtol", "atol"), [("bfloat16", 2.0**-7, 1e-4), ("float16", 5e-3, 2.5e-5)])
    @pytest.mark.parametrize("name", ["cmp_kv", "state_cache_out"])
    def test_its_tolerances(self, dtype, rtol, atol, name):
        golden = cr.generate("th_bf16_coff2_linear", dtype=dtype)
        right = widened(right_results(golden))[name]
        for share, passes in [(0.97, True), (1.03, False)]:
            moved = right + np.float32(share) * (atol + rtol * np.abs(right))
            assert cr.check(golden, {name: moved}, only=name, rule="cann").passed == passes

    def test_kv_and_scores_count_apart(self, golden):
        stores = golden.calls[0].layout.stores  # 26 rows of 256 and 256, so 33 outliers pass in each half
        for columns, passes in [(np.r_[:30, 256:286], True), (np.r_[:40], False)]:
            results = right_results(golden)
            results["state_cache_out"][stores.page[0], stores.row[0], columns] += 1
            assert cr.check(golden, results, rule="cann").passed == passes

    def test_no_unwritten_value_may_be_an_outlier(self, golden):
        results = right_results(golden)
        results["state_cache_out"][0, 0, 0] += 1
        assert failed(cr.check(golden, results, rule="cann")) == {"state_cache_out"}

    def test_it_takes_no_allowance(self, golden):
        with pytest.raises(ValueError, match="cannot be combined"):
            cr.check(golden, right_results(golden), rule="cann", allow="cache")


class TestThreeWay:
    """The backward's pytest."""

    def test_its_ratios_by_hand(self):
        truth = np.float32([2, 4, 0, 0, 0])
        device, benchmark = truth + np.float32([1, 0, 1, 1, 1]), truth + np.float32([0.25, 0.5, 1, 1, 0])
        ratios = three_way_ratios(device, benchmark, truth, np.dtype(np.float32))
        assert ratios == pytest.approx({"MARE": 4, "MERE": 2, "RMSE": (1 / 0.3125) ** 0.5, "small errors": 1.5})

    @pytest.mark.parametrize("kernel", ["blas", "float64_sums"])
    def test_kernels_that_round_their_row_gradients_or_not_both_pass(self, kernel):
        golden = cr.generate("th_c4a_bf16")
        report = cr.check(golden, call_backend(KERNELS[kernel], golden), rule="cann")
        assert report.passed and "MARE" in str(report), report

    def test_it_passes_projections_in_io_as_its_benchmark_has_them(self):
        golden = cr.generate("two_groups")
        results = call_backend(Kernel(rounds=("projections",)), golden)
        assert cr.check(golden, results, rule="cann", only="cmp_kv,saved,backward").passed
        assert not cr.check(golden, results).passed

    def test_its_backward_starts_from_the_kernels_own_saved_tensors(self):
        golden = cr.generate("two_groups")
        results = right_results(golden)
        results["kv"] *= 2
        assert failed(cr.check(golden, results, rule="cann")) == {"kv", "d_x", "d_wgate", "d_ape"}
        results = widened(right_results(golden))
        results["d_wkv"][0, 0] = np.nan
        assert failed(cr.check(golden, results, rule="cann")) == {"d_wkv"}


def listed(cli, table):
    rows = json.loads(cli("list", "--table", table, "--json").stdout)
    return [{key: value for key, value in row.items() if key != "purpose"} for row in rows]


def cells(table=PYTEST):
    return list(csv.reader(table.read_text().splitlines()))


def write_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def write_workbook(rows, title="Sheet1"):
    book = openpyxl.Workbook()
    book.active.title = title
    for row in rows:
        book.active.append(row)
    book.save("cases.xlsx")
    return "cases.xlsx"


def edited(column, value, table=PYTEST, row=1):
    rows = cells(table)
    rows[row][rows[0].index(column)] = value
    Path("cases.csv").write_text(write_csv(rows), encoding="utf-8")
    return "cases.csv"


class TestTables:
    def test_a_pytest_table(self, cli):
        linear, ring, defaults, decode = listed(cli, SAMPLES / "pytest_cases.xlsx")
        assert linear.items() >= {"lengths": [11, 6], "seqused": [10, 6], "start_pos": [6, 0], "block_size": 4}.items()
        assert ring.items() >= {"layout": "BSH", "dtype": "float16", "cache_mode": 2, "block_size": 12}.items()
        assert defaults.items() >= {"start_pos": [6], "seqused": None, "coff": 1, "hidden": 32, "head_dim": 8}.items()
        assert decode.items() >= {"layout": "TH", "lengths": [1, 1, 1], "start_pos": [5, 5, 5], "block_size": 2}.items()
        assert listed(cli, PYTEST) == [linear, ring, defaults, decode]

    def test_the_table_of_compressor_v2(self, cli):
        prefill, decode, ragged = listed(cli, SAMPLES / "pytest_v2_cases.csv")
        assert prefill.items() >= {"ape": False, "coff": 1, "cache_mode": 2, "ring_policy": "last"}.items()
        assert prefill["cache_gap"] and not decode["cache_gap"] and ragged["block_size"] == 8

    def test_ttks_two_tables_give_the_same_cases(self, cli):
        aclnn, e2e = listed(cli, ACLNN), listed(cli, E2E)
        assert aclnn[0].items() >= {"lengths": [9, 9], "seqused": [9, 6], "grad": True, "head_dim": 8}.items()
        assert [each | {"name": "", "grad": False} for each in aclnn] == [each | {"name": ""} for each in e2e]

    @pytest.mark.parametrize("table", sorted(SAMPLES.glob("*_cases.*")), ids=lambda path: path.name)
    def test_from_a_table_to_a_verdict(self, cli, table):
        cli("run", "support.kernels:backend", "--table", table, "--in-process")
        cli("gen", "--table", table)
        for path in Path("goldens").iterdir():
            np.savez(f"out_{path.stem}.npz", **right_results(cr.load(path)))
            cli("check", f"out_{path.stem}.npz")
        shutil.rmtree("goldens")
        cli("check", f"out_{path.stem}.npz", "--table", table, "--case", path.stem)

    @pytest.mark.parametrize(
        "save",
        [
            lambda rows: "\ufeff" + write_csv(rows),
            lambda rows: write_csv(rows, delimiter=";", lineterminator="\r"),
            lambda rows: write_csv(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
            lambda rows: write_csv([["Our cases"], [], rows[0], [""] * 21, *rows[1:], []]),
            lambda rows: write_csv([[*row[::-1], "", ""] for row in rows]),
            lambda rows: write_csv([[f" {cell.upper()} " for cell in rows[0]], *rows[1:]]),
            lambda rows: (
                write_csv(rows).replace(",32,", ",32.0,").replace("BF16", "bf16").replace('"0,11,17"', '"[0, 11, 17]"')
            ),
            lambda rows: write_csv(rows).replace('"10,6"', "10\uff0c6"),
        ],
    )
    def test_a_table_as_people_save_it(self, cli, save):
        Path("cases.csv").write_text(save(cells()), encoding="utf-8", newline="")
        assert listed(cli, "cases.csv") == listed(cli, PYTEST)

    def test_a_workbook_with_another_sheet_name_and_a_formula(self, cli):
        rows = cells()
        assert listed(cli, write_workbook([["title"], *rows], "Cases")) == listed(cli, PYTEST)
        rows[2][rows[0].index("seqused")] = "=1+1"
        assert "row 3, column seqused: it holds a formula" in one_line(
            cli("list", "--table", write_workbook(rows), status=2)
        )

    @pytest.mark.parametrize(
        ("column", "value", "problem"),
        [
            ("seqused", "10.6", "not a whole number"),
            ("seqused", "106", "has 1 values, but needs 2"),
            ("seqused", "12,6", "must be at most"),
            ("hidden_size", "1.000", "not a whole number"),
            ("hidden_size", "4,096", "not a whole number"),
            ("hidden_size", "__import__('os').mkdir('ran')", "not a whole number"),
            ("head_dim", "", "it is empty"),
            ("coff", "3", "takes 1 to 2"),
            ("layout_x", "TND", "unknown value"),
            ("cu_seqlens", "0,11,9", "never decrease"),
            ("batch_size", "2000000000", "which is the limit"),
        ],
    )
    def test_a_bad_cell_is_named(self, cli, column, value, problem):
        line = one_line(cli("gen", "--table", edited(column, value), status=2))
        assert f"row 2, column {column}: " in line and problem in line
        assert [path.name for path in Path().iterdir()] == ["cases.csv"]

    @pytest.mark.parametrize(
        ("column", "value", "problem"),
        [
            ("attributes", "__import__('os').mkdir('ran')", "plain Python dictionary"),
            ("attributes", "{'cmpRatio': 'four'}", "takes whole numbers"),
            ("attributes", "{'coff': 2, 'stateCacheStrideDim0': 4}", "at least a page's size"),
            ("tensor_view_shapes", "((2, 9, 32),)", "needs those of"),
            ("tensor_view_shapes", "(" * 5000, "plain Python tuple"),
            ("api_name", "aclnnMatmul", "neither"),
        ],
    )
    def test_a_bad_cell_of_ttk_is_named(self, cli, column, value, problem):
        line = one_line(cli("list", "--table", edited(column, value, ACLNN), status=2))
        assert f"row 2, column {column}: " in line and problem in line and not Path("ran").exists()

    def test_a_table_that_cannot_be_read(self, cli):
        text = PYTEST.read_text()
        for data, problem in [
            (text.replace('"0,11,17"', "0,11,17").encode(), "row 2, column 22: it has more cells than the header"),
            (text.replace("ring_bsh_fp16", "Linear_TH_bf16").encode(), "row 3, column testcase_name: row 2 is named"),
            (text.replace("ring_bsh", "\u73af").encode("gbk"), "row 3: it is not UTF-8"),
            (text.replace("Testcase_Name", "name").encode(), "no header"),
            (text.replace("start_pos", "seqused").encode(), "names it twice"),
            (text.splitlines()[0].encode(), "no case"),
            (text.splitlines()[0].encode() + b"\nx,1" * 10001, "more than 10000 rows"),
            (b" " * (33 * 2**20), "over the limit"),
            (b"PK\x03\x04 cut short", "not a readable .xlsx"),
        ]:
            Path("cases.csv").write_bytes(data)
            assert problem in one_line(cli("list", "--table", "cases.csv", status=2))
        with zipfile.ZipFile("packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/sharedStrings.xml", bytes(40 * 2**20))
        assert "over the limit" in one_line(cli("list", "--table", "packed.xlsx", status=2))

    def test_an_oversize_case_is_refused_before_any_is_written(self, cli):
        assert "over the limit of 16 GiB" in one_line(
            cli("gen", "--table", edited("Seq_len", "2000000000", row=3), status=2)
        )
        assert not Path("goldens").exists()

    @pytest.mark.parametrize(
        "name", ["../../escape", "=cmd|' /C calc'!A0", "-rf", "a,b $(c)", "x" * 300, "\u7528\u4f8b 1"]
    )
    def test_a_name_stays_text(self, cli, name):
        table = edited("Testcase_Name", name)
        cli("gen", "--table", table, "-o", "deep/er/goldens")
        cli("gen", "--table", table, "--format", "ttk", "-o", "deep/er/replay")
        assert [path.name for path in Path("deep").iterdir()] == ["er"]
        assert name in {cr.load(path).name for path in Path("deep/er/goldens").iterdir()}
        written = cells(Path("deep/er/replay/cases.csv"))[1][0]
        assert written[0].isalnum() and written.isascii() and Path("deep/er/replay", written).is_dir()
        cli("run", "support.kernels:backend", "--table", table, "--case", name, "--in-process")


def as_dump(source, target, flat=False, suffix=".bin", mode=""):
    """A replay folder's files, named as TTK's dumps are. Its goldens stand in for the device's outputs."""
    folder = Path(target) if flat else Path(target, source.name)
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        role, slot, dtype = file.stem.split("_")[:3]
        if dtype != "none":
            role = f"output{mode}" if role == "golden" else "input_tensor" if flat and "aclnn" in source.name else role
            path = folder / (f"{source.name}_{role}_{slot}{suffix}" if flat else f"{role}_{slot}_{dtype}{suffix}")
            values = np.fromfile(file, ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
            np.save(path, values) if suffix == ".npy" else values.tofile(path)
    return folder


class TestDumps:
    @pytest.mark.parametrize("flat", [False, True])
    @pytest.mark.parametrize("suffix", [".bin", ".npy"])
    def test_canns_goldens_pass_and_a_wrong_output_fails(self, cli, flat, suffix):
        for source in (SAMPLES / "ttk_replay").iterdir():
            folder = as_dump(source, "dump", flat, suffix)
            for name in ("tiling_data_dyn.bin", "run.log", "xpu_torch_0_float16.npy", "other_case_output_0.npy"):
                (folder / name).write_text("not ours to read")
        rows = [json.loads(line) for line in cli("check", "dump", "--table", ACLNN, "--json").stdout.splitlines()]
        assert [(row["case"], len(row["outputs"])) for row in rows] == [
            ("aclnn_bsh_linear_grad", 4),
            ("aclnn_th_ring", 2),
        ]
        assert cli("check", ".", "--table", E2E).stdout.startswith("PASS  e2e_th_ring")
        output = next(path for path in Path("dump").rglob(f"*output_0*{suffix}") if "e2e" in str(path))
        output.write_bytes(output.read_bytes()[:-64] + bytes(64))
        assert "cmp_kv           FAIL" in cli("check", "dump", "--table", E2E, status=1).stdout

    def test_each_mode_is_judged(self, cli):
        for mode in ("_eager", "_graph_cst"):
            folder = as_dump(SAMPLES / "ttk_replay/e2e_th_ring", "dump", mode=mode)
        (folder / "output_graph_cst_0_float16.bin").write_bytes(bytes(64))
        text = cli("check", folder, "--table", E2E, status=1).stdout
        assert "PASS  e2e_th_ring (eager)" in text and "FAIL  e2e_th_ring (graph_cst)" in text

    def test_what_cannot_be_judged(self, cli):
        assert "no device output" in one_line(cli("check", SAMPLES / "ttk_replay", "--table", ACLNN, status=2))
        folder = as_dump(SAMPLES / "ttk_replay/e2e_th_ring", "dump")
        assert "pytest table" in one_line(cli("check", "dump", "--table", PYTEST, status=2))
        shutil.copy(folder / "output_1_float32.bin", folder / "input_3_float32.bin")
        assert "the cache after the kernel ran" in one_line(cli("check", "dump", "--table", E2E, status=2))
        (folder / "input_1_float16.bin").write_bytes(bytes(10))
        assert "has 5 values, but the table gives wkv the shape" in one_line(
            cli("check", "dump", "--table", E2E, status=2)
        )
        (folder / "input_0_float16.bin").unlink()
        assert "no dump of input 0, x" in one_line(cli("check", "dump", "--table", E2E, status=2))


class TestReplay:
    def test_its_files_are_named_as_in_the_sample(self, cli):
        cli("gen", "--table", ACLNN, "--format", "ttk", "-o", "replay")
        for folder in ("aclnn_bsh_linear_grad", "aclnn_th_ring"):
            ours, theirs = (
                {file.name.partition("__")[0] for file in (root / folder).iterdir()}
                for root in (Path("replay"), SAMPLES / "ttk_replay")
            )
            assert ours >= theirs and len(ours) == 16
        assert listed(cli, "replay/cases.csv") == listed(cli, ACLNN)
        assert cells(Path("replay/cases.csv"))[0][:11] == cells(ACLNN)[0]

    def test_its_goldens_pass_as_dumps(self, cli):
        result = cli(
            "gen",
            "--case",
            "strided_cache,no_ape,two_groups,ring_smallest,serve_resume,page_past_4gib",
            "--target",
            "950",
            "--format",
            "ttk",
            "-o",
            "replay",
        )
        assert result.stderr.count("left out") == 2
        rows = list(csv.DictReader(Path("replay/cases.csv").read_text().splitlines()))
        for row in rows:
            assert ast.literal_eval(row["attributes"])["stateCacheStrideDim0"] > 0
            as_dump(Path("replay", row["testcase_name"]), "dump")
        assert cli("check", "dump", "--table", "replay/cases.csv").stdout.count("PASS  ") == 2 * len(rows) == 8

    def test_it_adds_to_its_own_folder_and_replaces_nothing_else(self, cli):
        for case in ("no_ape", "two_groups", "no_ape"):
            cli("gen", "--case", case, "--format", "ttk", "-o", "replay")
        assert [row[0] for row in cells(Path("replay/cases.csv"))[1:]] == ["no_ape", "two_groups"]
        Path("replay/no_ape/notes.txt").touch()
        assert "notes.txt" in one_line(cli("gen", "--case", "no_ape", "--format", "ttk", "-o", "replay", status=2))
        Path("mine").mkdir()
        shutil.copy(ACLNN, "mine/cases.csv")
        assert "not a table that `gen` wrote" in one_line(
            cli("gen", "--case", "no_ape", "--format", "ttk", "-o", "mine", status=2)
        )


class TestQuantCompressor:
    def test_hifloat8(self):
        np.testing.assert_array_equal(hifloat8.VALUES, HIFLOAT8)
        by_hand = {0x01: 2.0**-22, 0x08: 1, 0x0F: 1.875, 0x10: 2, 0x18: 0.5, 0x40: 16, 0x6E: 32768, 0xEF: -np.inf}
        assert {code: hifloat8.VALUES[code] for code in by_hand} == by_hand

    def test_the_library_equals_the_plain_operator_on_descaled_weights(self):
        golden = cr.generate("hifloat8_decode_ring")
        inputs = {name: value for name, value in golden.inputs.items() if name != "d_cmp_kv"}
        out = cr.quant_compressor(**inputs)
        assert out.cmp_kv.dtype == ml_dtypes.bfloat16 and cr.check(golden, vars(out)).passed
        plain = {name: value for name, value in inputs.items() if "descale" not in name and name != "quant_mode"}
        for name in ("x", "wkv", "wgate"):
            plain[name] = HIFLOAT8[inputs[name]].astype(float) * inputs[f"{name}_descale"][:, None]
        np.testing.assert_allclose(out.state_cache_out, cr.compressor(**plain).state_cache_out, atol=1e-5)

    def test_it_is_forward_only_and_needs_its_descales(self):
        inputs = cr.generate("hifloat8_decode_ring").inputs
        assert cr.check(cr.golden_for(inputs), right_results(cr.generate("hifloat8_decode_ring"))).passed
        with pytest.raises(ValueError, match="wkv_descale is missing"):
            cr.golden_for(inputs | {"wkv_descale": None})
        with pytest.raises(ValueError, match="forward only"):
            cr.generate("hifloat8_prefill", grad=True)
