"""Cases: their fields, the catalogue, page tables and data. Only `pages` and `data` import NumPy."""
