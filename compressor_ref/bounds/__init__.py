"""How far a correct kernel can be from the specification, step by step. docs/verdict.md has the formulas."""
