"""How to judge: `--only`, `--allow` and `--rule`. It needs no NumPy, so that a mistyped name is reported at once."""

from collections.abc import Iterable
from typing import NamedTuple

from ..base.errors import InputError
from ..base.typed import choose, words
from ..bounds.assumptions import ALLOWANCES
from ..operator.keys import result_names

_ALIASES = {"projection": "projections", "product": "products", "weights": "softmax", "softmax_weights": "softmax"}


class Method(NamedTuple):
    only: tuple[str, ...] = ()
    allow: frozenset[str] = frozenset()
    rule: str = "bounds"
    maps: bool = False  # keep what `--plot` draws

    @classmethod
    def of(
        cls, only: str | Iterable[str] | None, allow: str | Iterable[str], rule: str, maps: bool = False
    ) -> "Method":
        keys = (word.lower().replace("-", "_") for word in words(allow))
        allowed = frozenset(choose("allowance", _ALIASES.get(key, key), ALLOWANCES) for key in keys)
        rule = choose("rule", rule, ("bounds", "cann"))
        if allowed and rule == "cann":
            raise InputError("--allow widens the derived bounds, so it cannot be combined with --rule cann")
        return cls(tuple(result_names(only or ())), allowed, rule, maps)

    def as_words(self) -> list[str]:
        typed = []
        for option, names in (("--only", self.only), ("--allow", sorted(self.allow))):
            if names:
                typed += [option, ",".join(names)]
        return [*typed, "--rule", self.rule] if self.rule != "bounds" else typed
