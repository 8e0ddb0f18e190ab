"""From a model's name and the options to a loaded device."""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from jkv.engine import calibration
from jkv.engine.encoding_probe import encoding_changes
from jkv.errors import InvalidConfig
from jkv.models.checkpoint import Checkpoint
from jkv.models.hub import TEXT_FILES
from jkv.options import EngineOptions
from jkv.runtime import sizing
from jkv.runtime.device import Device
from jkv.runtime.jax_setup import find_devices
from jkv.runtime.program import Program
from jkv.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jkv.engine.hosts import Link

logger = logging.getLogger(__name__)

# The options that change what a page holds, and so what the model says.
_SHAPING = {
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "page_size",
    "window",
    "sink_tokens",
    "stride",
    "sparse_pages",
}


@dataclass(frozen=True)
class Loaded:
    checkpoints: list[Checkpoint]
    tokenizer: Tokenizer
    options: EngineOptions  # with every default filled in
    device: Device
    num_pages: int
    max_len: int
    fingerprint: str


def start(model: str, asked: EngineOptions, link: Link | None = None) -> Loaded:
    checkpoints = [Checkpoint.open(model)]
    config, tokenizer = checkpoints[0].config, Tokenizer(checkpoints[0].folder)
    devices = _devices(asked.tensor_parallel_size)
    options = sizing.resolve(asked, config, devices[0].platform)
    vocab = min(config.vocab_size, tokenizer.vocab_size)
    programs = [Program(config, options, devices, vocab=vocab)]
    if sizing.has_draft_model(options):
        checkpoints.append(_open_draft(str(options.speculative_model), tokenizer, vocab))
        programs.append(Program(checkpoints[1].config, options, devices, vocab=vocab, drafting=True))
    text = calibration.read_tokens(options, tokenizer, vocab)
    fingerprint = _digest(
        checkpoints[0].fingerprint(thorough=False),
        [_file_digest(checkpoints[0].folder / name) for name in TEXT_FILES],
        options.model_dump(include=_SHAPING),
        [text, options.max_model_len] if text else None,
    )

    needs = sizing.combined([program.needs for program in programs])
    memory = sizing.measure_memory(devices)
    num_pages = sizing.pool_pages(needs, config, options, memory, asked.max_model_len or options.page_size)
    if link:
        identity = options.model_dump(exclude={"kv_calibration", "disk_cache_dir"})
        kernels = [program.setup.kernels.describe() for program in programs]
        num_pages = link.agree(identity | {"weights": fingerprint, "kernels": kernels}, num_pages)
    max_len = programs[0].layout.max_len
    if sizing.sequence_pages(config, options, max_len) > num_pages:
        if options.sparse_pages:
            least = sizing.sequence_pages(config, options, max_len)
            raise InvalidConfig(
                f"sparse_pages={options.sparse_pages} needs a pool of {least} pages, not {num_pages}"
            )
        max_len = num_pages * options.page_size
        level = logging.WARNING if asked.max_model_len else logging.INFO
        logger.log(level, "The pool holds %d tokens, so that is the longest a sequence can be", max_len)
    logger.info(
        "Pool: %d pages of %d tokens, %.3g GiB a device",
        num_pages,
        options.page_size,
        num_pages * needs.page / 2**30,
    )

    device = Device(programs, checkpoints, num_pages)
    for index, program in enumerate(programs):
        each = program.setup.config
        for command in calibration.commands(text, each.max_positions, each.learned_positions):
            device.run(index, command)
    options = options.replace(num_pages=num_pages, max_model_len=max_len)
    return Loaded(checkpoints, tokenizer, options, device, num_pages, max_len, fingerprint)


def page_root(loaded: Loaded) -> bytes:
    """What every page's key starts from. Stored bytes also depend on the kernel's layout."""
    program = loaded.device.programs[0]
    layout = program.setup.kernels.attention.name, program.setup.shards
    shapes = [(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(program.page)]
    stored = loaded.options.disk_cache_dir
    weights = loaded.checkpoints[0].fingerprint() if stored else None
    changes = encoding_changes(program.setup.heads.format.scaled) if stored else []
    return _digest(loaded.fingerprint, layout, shapes, weights, *changes).encode()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _file_digest(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None


def _devices(count: int) -> list[jax.Device]:
    found = find_devices()
    if jax.process_count() > 1 and count != len(found):
        raise InvalidConfig(
            f"the hosts have {len(found)} devices between them, so set tensor_parallel_size to that"
        )
    if count > len(found):
        raise InvalidConfig(
            f"tensor_parallel_size is {count}, but JAX finds {len(found)} {found[0].platform} device(s)"
        )
    return found[:count]


def _open_draft(name: str, tokenizer: Tokenizer, vocab: int) -> Checkpoint:
    draft = Checkpoint.open(name)
    if Tokenizer(draft.folder).vocab_digest() != tokenizer.vocab_digest() or draft.config.vocab_size < vocab:
        raise InvalidConfig(
            f"speculative_model {name} has other tokens than the model that it would draft for"
        )
    return draft
