"""The worker process. It loads a backend, and answers pickled arguments on stdin with pickled replies on stdout."""

import faulthandler
import os
import signal
import sys
import time
from threading import Thread


def _end_with(parent: int) -> None:
    """For a parent that is killed outright while the backend hangs."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)  # itself, and whatever it started


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # From here on, whatever the backend prints, native code included, goes to stderr.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()  # a crash then shows the line that launched it
    Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    from ..backend.calling import engine_inputs_of
    from ..backend.loading import load_backend
    from ..base.errors import InputError
    from .pipe import receive, send
    from .reply import attempt

    try:
        backend = load_backend(sys.argv[1])
    except InputError as error:
        send(error, replies)
        return
    send(engine_inputs_of(backend), replies)
    while requests.peek(1):
        send(attempt(backend, receive(requests), caches_are_its_own=True), replies)
