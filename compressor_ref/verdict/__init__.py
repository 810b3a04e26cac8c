"""The verdict: bounds, comparison, known faults and the report. docs/verdict.md explains the method."""
