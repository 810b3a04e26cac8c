"""The operator around the specification: its tensors, the rules on them, long calls in pieces, and its functions."""
