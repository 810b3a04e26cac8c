"""Many cases on one backend. No case is blamed for what another did to the worker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..base.errors import InputError
from ..base.limits import MAX_GIB
from ..cases.catalogue import Entry
from ..cases.size import case_elements
from ..goldens.make import golden_of
from ..verdict.method import Method
from .causes import by_cause
from .hosts import Host
from .invariance import first_difference
from .trial import Outcome, try_case

Progress = Callable[[str, int, int], AbstractContextManager[None]]
LAST_FAILURES_RECHECKED = 3
MOST_NARROWED = 3  # failures whose earlier cases are narrowed down by halves, which takes many fresh workers


class Run(NamedTuple):
    entry: Entry
    outcome: Outcome
    earlier: tuple[tuple[Entry, bool], ...] = ()  # the cases before it in the same process, and whether each failed
    needs: tuple[Entry, ...] = ()  # other cases that its failure shows only with

    @property
    def failed(self) -> bool:
        return self.outcome.status == "fail"


@dataclass
class Session:
    host: Host
    method: Method
    repeat: int = 1
    invariant: bool = False
    max_gib: float = MAX_GIB
    progress: Progress = lambda *_: nullcontext()

    def __post_init__(self) -> None:
        self._history: list[tuple[Entry, bool]] = []
        self._history_of = 0  # which of the host's starts that is

    def run(self, entries: Sequence[Entry]) -> Iterator[Run]:
        """Gives each run once it is final. Failures, and cases that leave out a set of results, come last."""
        runs, held = [], []
        for done, entry in enumerate(entries):
            with self.progress(entry.name, done, len(entries)):
                runs.append(run := self.one(entry))
            if run.failed or (run.outcome.sets(judged=False) and not self.method.only):
                held.append(done)
            else:
                yield run
        if self.host.can_restart and any(run.failed and run.earlier for run in runs):
            with self.progress("trying the failures in a fresh process", 0, 1):
                rechecked = self._rechecked(runs)
            runs = [rechecked[index] if runs[index].failed else run for index, run in enumerate(runs)]
        yield from (with_omissions(runs[index], runs, self.method) for index in held)

    def one(self, entry: Entry, diagnosed: bool = True) -> Run:
        golden = golden_of(entry.case, entry.name, self.max_gib)
        try:
            self.host.ready()
        except InputError as error:
            if self.host.starts == 1:
                raise
            return Run(entry, Outcome("fail", note=str(error), cause="the backend did not load again"))
        if self._history_of != self.host.starts:
            self._history, self._history_of = [], self.host.starts
        outcome = try_case(self.host, golden, self.method, self.repeat, diagnosed)
        if self.invariant and outcome.status == "pass":
            trouble = first_difference(self.host, entry.case, self.method.only)
            if trouble and not trouble.not_implemented:
                outcome = Outcome("fail", note=trouble.text, cause=trouble.cause)
            elif trouble:
                outcome = replace(outcome, note=f"invariance not checked; {trouble.text}")
        run = Run(entry, outcome, tuple(self._history))
        self._history.append((entry, run.failed))
        return run

    def fails_after(self, entry: Entry, earlier: Sequence[Entry]) -> bool:
        """In a fresh process."""
        self.host.stop()
        for each in earlier:
            self.one(each, diagnosed=False)
        return self.one(entry, diagnosed=False).failed

    def _rechecked(self, runs: list[Run]) -> list[Run]:
        """A fresh process for every failure would be slow, so that is done only once a sample shows the need."""
        suspects = [run for run in runs if run.failed and run.earlier]
        if not self._is_tainted() and self._fail_again(suspects):
            return runs
        again = runs
        if any(failed for run in suspects for _, failed in run.earlier):
            self.host.stop()
            again = []
            for run in runs:
                again.append(self.one(run.entry))
                if again[-1].failed:
                    self.host.stop()
        settled, narrowed = [], 0
        for first, second in zip(runs, again, strict=True):
            # What failed with no failure before it stays failed, even if it does not repeat.
            run = first if first.failed and not any(failed for _, failed in first.earlier) else second
            if first.failed and run.failed and run.earlier and not self.fails_after(run.entry, ()):
                run, narrowed = self._with_its_needs(run, narrow=narrowed < MOST_NARROWED), narrowed + 1
            settled.append(run)
        return settled

    def _is_tainted(self) -> bool:
        """Whether a case that passed in this process no longer does."""
        passed = [entry for entry, failed in self._history if not failed]
        if not passed or len(passed) == len(self._history):
            return False
        before_any_failure = passed[: [failed for _, failed in self._history].index(True)] or passed
        return self.one(min(before_any_failure, key=lambda entry: case_elements(entry.case)), diagnosed=False).failed

    def _fail_again(self, suspects: list[Run]) -> bool:
        """In the reverse order, a case comes before any that could have damaged it."""
        groups = by_cause([(run.entry, run.outcome) for run in suspects])
        sample = {group[0].name for group in groups.values()} | {
            run.entry.name for run in suspects[-LAST_FAILURES_RECHECKED:]
        }
        self.host.stop()
        return all(self.one(run.entry, diagnosed=False).failed for run in suspects[::-1] if run.entry.name in sample)

    def _with_its_needs(self, run: Run, narrow: bool) -> Run:
        """For a failure that does not show alone. A stale launch plan is likeliest to come from the same shapes."""
        earlier = [entry for entry, _ in run.earlier]
        alike = [entry for entry in earlier if _shapes(entry) == _shapes(run.entry)]
        needs = next((each for each in (alike, earlier) if each and self.fails_after(run.entry, each)), [])
        while narrow and len(needs) > 1:
            halves = needs[: len(needs) // 2], needs[len(needs) // 2 :]
            if (half := next((each for each in halves if self.fails_after(run.entry, each)), None)) is None:
                break
            needs = half
        if needs:
            cause, note = "it depends on earlier cases", f"it passes alone, and fails after {_names(needs)}"
        else:
            cause, note = "it does not fail every time", "it did not fail again; look for a race with --repeat"
        outcome = replace(run.outcome, cause=cause, note="; ".join(filter(None, [run.outcome.note, note])))
        return run._replace(outcome=outcome, needs=tuple(needs))


def with_omissions(run: Run, runs: Sequence[Run], method: Method) -> Run:
    """A backend that gives a set of results in one case must give it in every case that has it."""
    for part in sorted(run.outcome.sets(judged=False)) if not (run.failed or method.only) else ():
        if giver := next((each for each in runs if part in each.outcome.sets(judged=True)), None):
            note = f"it left out the {part} results, which it gives in {giver.entry.name}"
            outcome = Outcome("fail", note=note, cause=f"it leaves out the {part} results")
            return run._replace(outcome=outcome, needs=(giver.entry,))
    return run


def _shapes(entry: Entry) -> tuple[object, ...]:
    return entry.case.token_shape(entry.case.steps[0]), entry.case.hidden


def _names(entries: Sequence[Entry]) -> str:
    return ", ".join(entry.name for entry in entries) if len(entries) <= 3 else f"{len(entries)} earlier cases"
