"""How far a correct kernel can be from the reference, carried through `rows`, `pooling` and `gradients`."""
