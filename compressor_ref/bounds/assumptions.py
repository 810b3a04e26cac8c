"""What the bounds may assume of the data, and allow the kernel."""

from dataclasses import dataclass

ALLOWANCES = {
    "projections": "the projections rounded to io",
    "cache": "kv and scores, ape included, held in io",
    "softmax": "the softmax weights rounded to io",
    "products": "each weight × kv rounded to io before the sum",
    "rope": "RoPE's tables and products rounded to io",
}


@dataclass(frozen=True)
class Assumptions:
    independent: bool  # the data is generated, so it is zero-mean and independent, and closed forms apply
    allow: frozenset[str] = frozenset()  # deliberate roundings
