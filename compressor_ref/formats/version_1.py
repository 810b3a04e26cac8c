"""Opens goldens of format version 1, which goldens/v1 pins.

They have all their inputs, but bounds of an older kind and no checksum on what is expected. So both are computed anew
from the inputs, and the stored values must be within the new bounds, or else they are damaged.
"""

from collections.abc import Mapping
from dataclasses import replace

from ..base.dtypes import Array
from ..base.errors import InputError
from ..checking import report_on
from ..goldens.expect import Reference
from ..goldens.golden import Golden
from ..verdict.method import Method


def migrate(unread: Golden, outputs: Mapping[str, Array]) -> Golden:
    calls = unread.calls
    saved = calls[0].has_backward or any(key.endswith("expected.kv") for key in outputs)
    golden = replace(unread, expected=Reference(calls[0], unread.assumptions()).expect(calls, saved))
    stored = {key.replace("expected.", ""): values for key, values in outputs.items() if "expected." in key}
    try:
        failures = report_on(golden, stored, Method(tuple(golden.result_names)), diagnosed=False).failures
    except InputError as error:
        raise InputError(f"{golden.path} is not a whole golden: {error}") from None
    if failures:
        problem = "missing" if failures[0].status == "missing" else "damaged"
        raise InputError(f"expected.{failures[0].name} of {golden.path} is {problem}; make it again with `gen`")
    return golden
