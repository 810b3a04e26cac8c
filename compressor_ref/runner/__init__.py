"""Runs a backend on cases, in a supervised worker process, and judges what comes back."""
