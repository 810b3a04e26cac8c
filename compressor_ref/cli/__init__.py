"""The command line: the only place that prints or exits. Commands import NumPy late, so that `--help` is quick."""

import warnings
from typing import Any

import click

from .. import __version__
from ..errors import InputError
from . import check, explain, faults, fuzz, gen, listing, run
from .output import UNUSABLE, complain


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(message, "warning")
            try:
                return super().invoke(ctx)
            except InputError as error:
                complain(error)
            except MemoryError as error:
                complain(f"out of memory: {error}")
            except KeyboardInterrupt:
                ctx.exit(130)  # click's own 1 would say that the results are wrong
        raise click.exceptions.Exit(UNUSABLE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="compressor-ref")
def main() -> None:
    """The reference for DeepSeek-V4's KV Compressor: goldens, and a verdict on a kernel's results.

    Exit status: 0 everything checked passed, 1 the results are wrong, 2 the input could not be used.
    """


for module in (listing, gen, check, run, fuzz, explain, faults):
    main.add_command(module.command)
