"""The command line: the only place that prints or exits. Commands import NumPy late, so that `--help` is quick."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import current_thread, main_thread
from typing import Any

import click

from .. import __version__
from ..base.errors import InputError
from ..base.wording import one_line
from . import check, explain, faults, fuzz, gen, listing, run
from .output import UNUSABLE, complain


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")  # a GBK or cp1252 console lacks a few of the signs
        with _unusable_on_error():
            return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings(), _cleaning_up_when_terminated(), _unusable_on_error():
            warnings.showwarning = lambda message, *_, **__: complain(message, "warning")
            return super().invoke(ctx)


@contextmanager
def _unusable_on_error() -> Iterator[None]:
    """Python's and click's own status for any trouble is 1, which would say that the results are wrong."""
    try:
        yield
        return
    except (click.ClickException, click.exceptions.Exit):
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except InputError as error:
        complain(error)
    except MemoryError as error:
        complain(f"out of memory: {error}")
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            complain(f"{error.filename or 'cannot write the output'}: {error.strerror or error}")
        with suppress(OSError, ValueError):  # what is still buffered must not fail again at exit
            if not error.filename:
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if os.environ.get("COMPRESSOR_REF_TRACEBACK"):
            raise
        complain(f"{type(error).__name__}: {one_line(error)}; COMPRESSOR_REF_TRACEBACK=1 shows where")
    sys.exit(UNUSABLE)


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """By default these signals end Python at once, which would leave drafts and workers behind."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [
        each for each in numbers if current_thread() is main_thread() and signal.getsignal(each) == signal.SIG_DFL
    ]
    for each in numbers:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in numbers:
            signal.signal(each, signal.SIG_DFL)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="compressor-ref")
def main() -> None:
    """The reference for DeepSeek-V4's KV Compressor: goldens, and a verdict on a kernel's results.

    Exit status: 0 everything checked passed, 1 the results are wrong, 2 the input could not be used or cannot tell.
    """
    # Idle OpenBLAS threads spin for 2^26 cycles, which takes the cores from the worker whenever its turn comes.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


for module in (listing, gen, check, run, fuzz, explain, faults):
    main.add_command(module.command)
