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


class _Pickler(pickle.Pickler):
    """Puts an array's shape and dtype in its place."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.arrays: list[Array] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            return None
        self.arrays.append(value)
        return value.shape, value.dtype


class _Unpickler(pickle.Unpickler):
    """Leaves the arrays to be filled."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.arrays: list[Array] = []

    def persistent_load(self, shape_and_dtype: Any) -> Array:
        self.arrays.append(np.empty(*shape_and_dtype))
        return self.arrays[-1]


def send(message: Any, pipe: Any) -> None:
    outline = io.BytesIO()
    pickler = _Pickler(outline)
    pickler.dump(message)
    pickle.dump(outline.getvalue(), pipe)
    for array in pickler.arrays:
        pipe.write(_bytes(array))
    pipe.flush()


def receive(pipe: Any) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickle.load(pipe)))
    message = unpickler.load()
    for array in unpickler.arrays:
        if pipe.readinto(_bytes(array)) < array.nbytes:
            raise EOFError
    return message


def _bytes(array: Array) -> memoryview:
    return array.ravel().view(UINT8).data
