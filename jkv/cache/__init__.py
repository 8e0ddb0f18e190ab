"""Page pool, page tables, prefix index, and the host and disk tiers."""
