"""Why a result failed. Faults are tried on a few of the wrong rows, so the cost does not grow with the batch."""
