"""Defaults that both the command line and the library show."""

MAX_GIB = 16.0  # of a golden's arrays
TIMEOUT = 300.0  # seconds for one call of a backend, which leaves room for a first compilation
