"""Errors, dtypes, wording and array conversion: nothing here knows the operator."""
