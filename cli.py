#!/usr/bin/env python3
"""Runs `compressor-ref` from a checkout, without installing it."""

from compressor_ref.cli import main

if __name__ == "__main__":
    main()
