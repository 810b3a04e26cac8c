"""The specification. It needs NumPy and ml_dtypes alone, and assumes that its inputs are valid."""
