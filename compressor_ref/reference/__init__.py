"""The operator. Read `walk`, `cache`, `forward` and `backward` in that order; `api` has the entry points."""
