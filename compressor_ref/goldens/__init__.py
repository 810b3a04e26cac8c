"""A golden as plain data, and how it is computed. Nothing here reads or writes a file."""
