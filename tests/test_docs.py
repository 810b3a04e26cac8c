"""Every code block in the README and docs/ runs, and what a console block shows is what it prints."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.helpers import ROOT

from compressor_ref.backend.engine_inputs import ENGINE_INPUTS
from compressor_ref.bounds.assumptions import ALLOWANCES
from compressor_ref.cases.catalogue import CATALOGUE, TAGS
from compressor_ref.cases.fields import FIELDS
from compressor_ref.cases.models import MODELS
from compressor_ref.cases.targets import TARGETS
from compressor_ref.faults import FAULTS
from compressor_ref.operator.tensors import KV_FORMATS
from compressor_ref.testing import cases

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
STACKS = {name: find_spec(name) for name in ("torch", "jax", "triton")} | {"g++": shutil.which("g++")}


def to_four_places(lines):
    """The last digits of exp differ between processors."""
    return [re.sub(r"(\.\d{4})\d+", r"\1", line) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page, tmp_path):
    for folder in ("examples", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "BENCHMARK_TOY_SIZES": "1"}, "text": True}
    absent = set()
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
        if missing := {stack for stack, found in STACKS.items() if stack in code and not found}:
            absent |= missing
        elif language == "console":
            for step in re.split(r"^\$ ", code, flags=re.M)[1:]:
                command, *shown = step.splitlines()
                printed = subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE, **options)
                assert printed.returncode == any(line.startswith("FAIL") for line in shown)
                assert to_four_places(printed.stdout.splitlines()) == to_four_places(shown)
        else:
            code = re.sub(r"^python3 -m venv .*&& (pytest .*)?", "", code)  # .ci/run runs the lines that install
            program = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[language]
            subprocess.run([*program, code], check=True, **options)
    if absent:
        pytest.skip(f"the other blocks ran, but some need {', '.join(sorted(absent))}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-").replace("'", "") for heading in headings]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("cases.md", (*FIELDS, *TAGS)),
        ("verdict.md", ALLOWANCES),
        ("operator.md", (*KV_FORMATS, *MODELS)),
        ("serving.md", ENGINE_INPUTS),
        ("ascend.md", TARGETS),
    ],
)
def test_nothing_is_left_out(page, names):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_counts_are_right():
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    assert f"{len(CATALOGUE)} cases" in text and f"{len(FAULTS)} known faults" in text
    assert f"the {len(cases())} cases" in (ROOT / "docs/cases.md").read_text(encoding="utf-8")
