"""Where a backend runs: in a worker process that is watched and can be replaced, or in this one."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout, suppress
from threading import Event, Timer
from typing import Any

from ..backend.calling import Backend, Results, engine_inputs_of
from ..backend.loading import load_backend
from ..base.errors import InputError
from ..goldens.golden import copies
from .pipe import open_pipe, receive, send
from .reply import Trouble, attempt

TIME_TO_LEAVE = 2.0  # seconds for a healthy worker's own exit handlers


class InProcess:
    """For debuggers and profilers, and for pytest."""

    can_restart = False
    starts = 1

    def __init__(self, backend: Backend | str, raises: bool = False) -> None:
        """With `raises`, the backend's own exceptions go on to the caller, with their tracebacks."""
        self._raises = raises
        with redirect_stdout(sys.stderr):
            self._backend = load_backend(backend) if isinstance(backend, str) else backend

    def ready(self) -> list[str]:
        """The engine inputs that the backend names."""
        return engine_inputs_of(self._backend)

    def call(self, arguments: Mapping[str, Any]) -> Results | Trouble:
        with nullcontext() if self._raises else redirect_stdout(sys.stderr):
            reply = attempt(self._backend, arguments, caches_are_its_own=False, raises=self._raises)
        return reply if isinstance(reply, Trouble) else copies(reply)  # it may write its next results over these

    def stop(self, gently: bool = False) -> None:
        pass


class Worker:
    """Its process starts at once, so that the backend loads while the first golden is made."""

    can_restart = True

    def __init__(self, target: str, timeout: float) -> None:
        self._target, self._timeout = target, timeout
        self.starts = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._engine_inputs: list[str] | None = None
        self._start()

    def _start(self) -> None:
        # It gets this process's path, and not the current folder, where a user's file could shadow a module.
        code = f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.worker import main; main()"
        (stdin, self._requests), (self._replies, stdout) = open_pipe(), open_pipe()
        with stdin, stdout:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", code, self._target, *sys.path],
                stdin=stdin,
                stdout=stdout,
                start_new_session=True,  # so that whatever it starts can be ended with it
            )
        self.starts += 1

    def ready(self) -> list[str]:
        """Waits until the backend is loaded, and gives the engine inputs that it names."""
        if self._process is None:
            self._start()
        if self._engine_inputs is None:
            reply = self._exchange(None)
            if not isinstance(reply, list):
                self.stop()
                raise (
                    reply if isinstance(reply, InputError) else InputError(f"cannot load {self._target}: {reply.text}")
                )
            self._engine_inputs = reply
        return self._engine_inputs

    def call(self, arguments: Mapping[str, Any]) -> Results | Trouble:
        reply = self._exchange(arguments)
        if isinstance(reply, Trouble) and reply.taints_process:
            self.stop()
        return reply

    def _exchange(self, request: Any) -> Any:
        process, late = self._process, Event()
        assert process is not None

        def give_up() -> None:
            late.set()
            _kill(process)

        timer = Timer(self._timeout, give_up)
        timer.daemon = True
        timer.start()
        try:
            if request is not None:
                send(request, self._requests)
            return receive(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            text = (
                f"no answer within {self._timeout:g} s; --timeout allows longer" if late.is_set() else _ending(status)
            )
            return Trouble(text, text, taints_process=True)
        finally:
            timer.cancel()

    def stop(self, gently: bool = False) -> None:
        process, self._process, self._engine_inputs = self._process, None, None
        if process is None:
            return
        try:
            if gently:
                with suppress(OSError, subprocess.TimeoutExpired):
                    self._requests.close()
                    process.wait(TIME_TO_LEAVE)
        finally:
            _kill(process)
            process.wait()
            self._replies.close()
            with suppress(OSError):  # a request may be half sent
                self._requests.close()


Host = InProcess | Worker


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def _ending(status: int) -> str:
    if status >= 0:
        return f"the backend ended its process, with exit status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"the backend crashed with {name} ({signal.strsignal(-status)})"
