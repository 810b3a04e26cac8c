"""How far a correct kernel can be from the specification, step by step. docs/bounds.md has the formulas."""
