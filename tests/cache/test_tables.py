import jax
import numpy as np

from jkv.cache.groups import Grouping, Retention
from jkv.cache.lease import Lease
from jkv.cache.manager import CacheManager
from jkv.cache.prefixes import MISS
from jkv.cache.tables import PageTables


def test_page_tables_are_a_pytree_that_follows_the_host_through_jit():
    cache = CacheManager(Grouping([Retention(16)]), 8, rows=2, max_tokens=64, root=None)
    on_device = jax.tree.map(jax.numpy.array, cache.tables)
    lease = Lease(list(range(64)), b"")
    cache.open(lease, 1, MISS)
    for tokens, changed in [(40, 2), (1, 0), (8, 1)]:
        cache.grow(lease, tokens)
        _, updates = cache.drain()
        assert len(updates.block) == changed
        on_device = jax.jit(PageTables.updated)(on_device, updates)
        assert isinstance(on_device, PageTables)
        np.testing.assert_array_equal(on_device.blocks[1, : len(lease.pages[0])], lease.pages[0])
