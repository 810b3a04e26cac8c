"""Messages between `run` and its worker. Arrays follow the pickle as raw bytes, since pickle would copy them twice."""

import io
import os
import pickle
import socket
import sys
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from ..base.dtypes import UINT8, Array


def open_pipe() -> tuple[BinaryIO, BinaryIO]:
    """Its reading and its writing end. Tensors cross a socket with a large buffer several times as fast as a pipe."""
    if sys.platform == "win32":  # where a socket cannot be a child's stdin
        reading, writing = os.pipe()
    else:
        ends = socket.socketpair()
        with suppress(OSError):  # some systems refuse so large a buffer
            ends[1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)
        reading, writing = (end.detach() for end in ends)
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def send(message: Any, pipe: Any) -> None:
    arrays: list[Array] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, np.ndarray) or value.dtype.hasobject:
                return None
            arrays.append(value)
            return value.shape, value.dtype

    Pickler(outline := io.BytesIO()).dump(message)
    pickle.dump(outline.getvalue(), pipe)
    for array in arrays:
        pipe.write(_bytes(array))
    pipe.flush()


def receive(pipe: Any) -> Any:
    arrays: list[Array] = []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, shape_and_dtype: Any) -> Array:
            arrays.append(np.empty(*shape_and_dtype))
            return arrays[-1]

    message = Unpickler(io.BytesIO(pickle.load(pipe))).load()
    for array in arrays:
        if pipe.readinto(_bytes(array)) < array.nbytes:
            raise EOFError
    return message


def _bytes(array: Array) -> memoryview:
    return array.ravel().view(UINT8).data
