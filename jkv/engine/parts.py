"""Builds the cache and the scheduler, and plugs in the features that the options ask for."""

from collections.abc import Iterator

import numpy as np

from jkv.cache.disk import DiskStore
from jkv.cache.paged import PagedCache
from jkv.cache.tiers import Tiers
from jkv.engine.drafting import DraftProposer
from jkv.engine.feeder import pieces
from jkv.engine.mover import Mover
from jkv.engine.sparse import SparseContexts
from jkv.engine.startup import Loaded, page_root
from jkv.errors import InvalidConfig
from jkv.runtime import sizing
from jkv.runtime.layout import TRANSFERS
from jkv.scheduling.proposers import NgramProposer, Proposer
from jkv.scheduling.scheduler import Scheduler
from jkv.scheduling.speculation import Speculator
from jkv.scheduling.timing import StepTimes


class Parts:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        options, program = loaded.options, loaded.device.programs[0]
        self.page_bytes = program.needs.page * program.setup.shards
        self._root = page_root(loaded) if options.prefix_caching else None
        self.times = StepTimes()
        self.mover = Mover(loaded.device)
        self.tiers: Tiers | None = None
        self.speculator: Speculator | None = None
        self.sparse: SparseContexts | None = None

        for name in ("host_cache_bytes", "disk_cache_bytes"):
            if 0 < getattr(options, name) < self.page_bytes:
                raise InvalidConfig(f"{name} is too small to hold one page of {self.page_bytes} bytes")
        if options.host_cache_bytes or options.disk_cache_dir:
            disk = (
                DiskStore(options.disk_cache_dir, options.disk_cache_bytes)
                if options.disk_cache_dir
                else None
            )
            self.tiers = Tiers(self.page_bytes, options.host_cache_bytes, disk)
        self.cache = self._cache(0, self.tiers)
        self.scheduler = Scheduler(self.cache, program.layout.rows, program.layout.tokens)
        if self.tiers or options.sparse_pages:
            self._swap_seconds = self.mover.time_round_trip()
        if self.tiers:
            self.scheduler.keep_preempted = self._swapping_is_cheaper
        if options.speculative_model:
            proposer = self._proposer()
            fixed = options.num_speculative_tokens is not None
            self.speculator = Speculator(proposer, self.cache, self.times, sizing.most_drafts(options), fixed)
            self.scheduler.on_release = proposer.release
        if options.sparse_pages:
            recent = self.cache.retention.pages(sizing.SPARSE_RECENT_TOKENS)
            self.sparse = SparseContexts(self.cache, self.mover, options.sparse_pages, recent)
            self.scheduler.sharing = False
            self.scheduler.most_tokens = self.sparse.most_tokens
            self.scheduler.on_release = self.sparse.release
            self.cache.most_pages = sizing.sequence_pages(program.setup.config, options, loaded.max_len)

    def _cache(self, model: int, tiers: Tiers | None) -> PagedCache:
        loaded, program = self._loaded, self._loaded.device.programs[model]
        return PagedCache(
            loaded.num_pages,
            program.layout.rows,
            program.layout.max_len,
            sizing.retention(program.setup.config, loaded.options),
            self._root,
            tiers,
        )

    def _proposer(self) -> Proposer:
        loaded = self._loaded
        if not sizing.has_draft_model(loaded.options):
            return NgramProposer()
        config = loaded.checkpoints[1].config
        reach = config.max_positions if config.learned_positions else loaded.max_len
        return DraftProposer(loaded.device, self._cache(1, None), reach)

    def _swapping_is_cheaper(self) -> bool:
        """A preempted sequence's pages are cached, and so offloaded when evicted, unless recomputing wins."""
        budget = self.scheduler.budget
        return (
            not self.times or self._swap_seconds < self.times.estimate(budget) * self.cache.page_size / budget
        )

    def close(self) -> None:
        if self.tiers:
            self.mover.perform(self.cache.drain()[0], self.tiers)
            self.tiers.close(self._cached_pages())

    def _cached_pages(self) -> Iterator[tuple[bytes, np.ndarray]]:
        for piece in pieces(self.cache.pool.newest_first(), TRANSFERS):
            pages, keys = zip(*piece, strict=True)
            yield from zip(keys, self.mover.read(list(pages))(), strict=True)
