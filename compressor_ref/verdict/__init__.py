"""Compares results with a golden, and says where they are wrong."""
