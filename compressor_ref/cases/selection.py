"""Choosing cases, and naming those that differ from the catalogue's.

`two_groups@c4a@950` is that case recast to a model's shape and adapted to a target. A hash follows any other change.
"""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any
from zlib import crc32

from ..base.errors import InputError, unknown
from ..base.typed import choose, words
from .catalogue import CATALOGUE, OPT_IN_TAGS, SHAPE_TAGS, TAGS, Entry
from .fields import Case, parse_fields, typed_value
from .models import MODELS, has_shape, recast
from .targets import TARGETS, adapt


@dataclass(frozen=True)
class Selection:
    """The options that choose and change cases."""

    patterns: Sequence[str] = ()
    tags: str | Iterable[str] = ()
    exclude: str | Iterable[str] = ()
    target: str | None = None
    model: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)

    def entries(
        self, skipped_by_default: Iterable[str] = OPT_IN_TAGS, source: Mapping[str, Entry] = CATALOGUE
    ) -> list[Entry]:
        """The cases that match any pattern and any tag. With neither, the default set."""
        wanted, unwanted = ({choose("tag", tag, TAGS) for tag in words(typed)} for typed in (self.tags, self.exclude))
        if not self.patterns and wanted.isdisjoint(skipped_by_default):
            # So that a plain kernel passes --tag serving too. One that ends after RoPE takes the cases made for that.
            after_rope = parse_fields(self.changes).get("exit") == "rope"
            unwanted |= set(skipped_by_default) - ({"rope"} if after_rope else set())
        chosen = [
            entry
            for entry in _matching(self.patterns, source)
            if (not wanted or wanted & set(entry.tags)) and not unwanted & set(entry.tags)
        ]
        if self.model:
            chosen = _recast(chosen, choose("model", self.model, MODELS))
        target = choose("target", self.target, TARGETS) if self.target else None
        varied = [each for entry in chosen if (each := vary(entry, self.changes, target))]
        if not varied:
            raise InputError("no case matches all of the names, tags, model and target given")
        return varied

    def as_words(self, entries: Iterable[Entry]) -> list[str]:
        """The options that choose just these of its entries again."""
        typed = [word for entry in entries for word in ("--case", entry.origin)]
        for option, value in (("--model", self.model), ("--target", self.target)):
            if value:
                typed += [option, value]
        return typed + _settings(f"{name}={typed_value(value)}" for name, value in self.changes.items())


def find(name: str) -> Entry:
    base, *suffixes = name.split("@")
    return _with_suffixes(CATALOGUE[choose("case", base, CATALOGUE)], suffixes)


def vary(entry: Entry, changes: Mapping[str, Any], target: str | None = None) -> Entry | None:
    """The entry with some fields changed, then adapted to the target; None if that cannot take it."""
    try:
        case: Case | None = entry.case.changed(changes) if changes else entry.case
    except InputError as error:
        raise InputError(f"{entry.name}: {error}") from None
    if target and case:
        asked, case = case, adapt(case, target)
        if case is None or any(getattr(case, name) != getattr(asked, name) for name in changes):
            return None
        if case != asked and (plain := adapt(entry.case, target)):
            entry = replace(entry, name=f"{entry.name}@{target}", case=plain)
    assert case is not None
    differences = " ".join(case.differences(entry.case))
    return replace(entry, name=f"{entry.name}-{crc32(differences.encode()):08x}", case=case) if differences else entry


def reproducer(command: Sequence[str], name: str, case: Case) -> str:
    """A command line for exactly this case, whatever its name.

    >>> reproducer(["gen"], "drawn", Case(lengths=(3, 5), grad=True))
    'compressor-ref gen --case two_groups --set lengths=3,5'
    """
    name = name.partition("-")[0]
    base = find(name if name.partition("@")[0] in CATALOGUE else "two_groups")
    return shlex.join(["compressor-ref", *command, "--case", base.name, *_settings(case.differences(base.case))])


def _settings(changes: Iterable[str]) -> list[str]:
    return [word for change in changes for word in ("--set", change)]


def _matching(patterns: Sequence[str], source: Mapping[str, Entry]) -> list[Entry]:
    """In the source's order, whatever that of the patterns."""
    if not patterns:
        return list(source.values())
    suffixes: dict[str, dict[tuple[str, ...], None]] = {}
    for typed in patterns:
        if typed in source:  # a table's names may hold any character
            suffixes.setdefault(typed, {})[()] = None
            continue
        for each in typed.split(","):
            pattern, *more = _plain(each).split("@")
            names = [name for name in source if fnmatchcase(_plain(name), pattern)]
            if not names:
                raise unknown("case", each, source)
            for name in names:
                suffixes.setdefault(name, {})[tuple(more)] = None
    return [_with_suffixes(entry, each) for name, entry in source.items() for each in suffixes.get(name, ())]


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _with_suffixes(entry: Entry, suffixes: Iterable[str]) -> Entry:
    for typed in suffixes:
        suffix = choose("model or target", typed, (*MODELS, *TARGETS))
        case = recast(entry.case, suffix) if suffix in MODELS else adapt(entry.case, suffix)
        if case is None:
            raise InputError(f"{entry.name} is outside the limits of target {suffix}")
        entry = replace(entry, name=f"{entry.name}@{suffix}", origin=f"{entry.name}@{suffix}", case=case)
    return entry


def _recast(entries: list[Entry], model: str) -> list[Entry]:
    """Of those that become the same case, the one stays that was nearest to it."""
    fitting = [entry for entry in entries if SHAPE_TAGS.isdisjoint(entry.tags) or has_shape(entry.case, model)]
    cases = {entry.name: recast(entry.case, model) for entry in fitting}
    by_distance = sorted(fitting, key=lambda entry: len(cases[entry.name].differences(entry.case)))
    nearest = {cases[entry.name]: entry for entry in reversed(by_distance)}
    return [
        replace(entry, name=f"{entry.name}@{model}", case=cases[entry.name])
        for entry in fitting
        if nearest[cases[entry.name]] is entry
    ]
