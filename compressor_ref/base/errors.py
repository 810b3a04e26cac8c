"""The one exception for input that cannot be used."""

from collections.abc import Iterable


class InputError(ValueError):
    """An argument, option or file breaks a rule. The message names it, its value and the rule."""

    def __init__(self, message: str, subject: str | None = None) -> None:
        super().__init__(message)
        self.subject = subject  # the case field at fault, for a caller that knows where the field came from


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, with the nearest one that does.

    >>> unknown("field", "hiden", ["hidden", "coff"])
    InputError("unknown field 'hiden'; did you mean 'hidden'?")
    """
    from difflib import get_close_matches

    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1, cutoff=0.6 if len(choices) <= 12 else 0)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return InputError(f"unknown {kind} {name!r}; {hint}")
