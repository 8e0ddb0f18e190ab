"""Cache groups and their pages: the pool, prefix hits, pins, sparse contexts, and stores below the device."""
