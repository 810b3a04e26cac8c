"""A backend is a function from a call's inputs to results by name. This package loads and calls one."""

from .calling import Backend, call_backend

__all__ = ["Backend", "call_backend"]
