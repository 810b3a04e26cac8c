"""The hash of each case's inputs. Run this file to rewrite goldens/manifest.json after changing the catalogue."""

import json
from pathlib import Path

from compressor_ref.cases.catalogue import CATALOGUE
from compressor_ref.cases.data import make_inputs
from compressor_ref.cases.pages import spec_of
from compressor_ref.formats.golden_meta import input_hash, input_tensors
from compressor_ref.goldens.make import prepare_calls

MANIFEST = Path(__file__).parents[2] / "goldens" / "manifest.json"


def hashes():
    return {
        name: input_hash(input_tensors(prepare_calls(make_inputs(entry.case), spec_of(entry.case).io)))
        for name, entry in CATALOGUE.items()
    }


if __name__ == "__main__":
    MANIFEST.write_text(json.dumps(hashes(), indent=1) + "\n")
