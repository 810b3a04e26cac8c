"""Files: reading and writing containers, the golden format, and finding a result's golden."""
