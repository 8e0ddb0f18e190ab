"""Converts a checkpoint to fewer KV heads or to a latent cache, and measures what that costs."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from jkv.errors import InvalidConfig
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.saving import save_checkpoint
from jkv.models.checkpoints.storage import storage_errors, storage_path
from jkv.models.merging import why_no_latent
from jkv.models.spec import ModelConfig
from jkv.params import SamplingParams
from jkv.runtime.jax_setup import find_devices
from jkv.settings import Settings
from jkv.text.tokenizer import Tokenizer
from jkv.uptrain import evaluation
from jkv.uptrain.calibration import collect, collect_for_latent
from jkv.uptrain.evaluation import Windows, host_params, read_tokens, split_windows, window_perplexity
from jkv.uptrain.heads import Method, merge_heads, with_kv_heads
from jkv.uptrain.latent import to_latent
from jkv.uptrain.rotary_width import best_rotary
from jkv.userfiles import File

logger = logging.getLogger(__name__)

_LEAST_TOKENS = 256
_LEAST_LATENT = 4  # one pair that turns, and two numbers that do not


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What `convert` measured. Cache bytes are for one token, in 16-bit pages."""

    kv_heads_before: int
    kv_heads_after: int
    cache_bytes_before: int
    cache_bytes_after: int
    perplexity_before: float
    perplexity_after: float
    calibration_tokens: int
    eval_tokens: int


class _Options(Settings):
    kv_heads: int | None
    latent: int | None
    method: Method
    calibration: Path | None
    calibration_tokens: int = Field(ge=_LEAST_TOKENS, le=2**24)
    eval_text: Path | None
    eval_tokens: int = Field(ge=2, le=2**24)
    seed: int = Field(ge=0)


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    kv_heads: int | None = None,
    latent: int | None = None,
    method: Method = "fit",
    calibration: File | None = None,
    calibration_tokens: int = 8192,
    eval_text: File | None = None,
    eval_tokens: int = 2048,
    seed: int = 0,
) -> Conversion:
    """Writes `model` to the folder `out`, with fewer KV heads or a latent, as `jkv convert` does."""
    options = _Options(**{name: value for name, value in locals().items() if name in _Options.model_fields})
    if (kv_heads is None) == (latent is None):
        raise InvalidConfig("give either kv_heads or latent")
    if latent is not None and method != "fit":
        raise InvalidConfig(f"method {method} merges KV heads; a latent is always fitted")
    if method != "fit" and calibration and eval_text:
        raise InvalidConfig(f"method {method} fits nothing, so with eval_text it has no use for calibration")
    with storage_errors(out):
        if (storage_path(out) / "config.json").exists():
            raise InvalidConfig(f"{out} already holds a model; choose another folder, or delete it first")
    checkpoint = Checkpoint.open(model)
    find_devices()  # warns of an accelerator that goes unused
    before = checkpoint.config
    if options.kv_heads is None:
        _check_latent(before, options.latent or 0)
    else:
        after = with_kv_heads(before, options.kv_heads)
    fitting, held_out = _texts(checkpoint, options)
    params = host_params(checkpoint)
    if fitting:
        logger.info("Fitting on %d tokens", sum(map(len, fitting)))
    if fitting and before.attention[0].qk_norm:
        logger.warning(
            "This model normalizes each head's queries and keys, so key maps cannot be folded into Q. "
            "Keys get a weighted mean with matched signs; values get the full fit"
        )
    if options.kv_heads is None:
        after, merged = fit_latent(before, params, fitting, options.latent or 0)
    else:
        statistics = collect(before, params, fitting) if fitting else ()
        merged = merge_heads(
            before, params, options.kv_heads, method, statistics=statistics, seed=options.seed
        )
    save_checkpoint(out, after, merged, text_files=checkpoint.folder)
    logger.info("Wrote %s; measuring perplexity", out)
    return Conversion(
        kv_heads_before=before.num_kv_heads,
        kv_heads_after=after.num_kv_heads,
        cache_bytes_before=cache_bytes(before),
        cache_bytes_after=cache_bytes(after),
        perplexity_before=window_perplexity(before, params, held_out),
        perplexity_after=window_perplexity(after, merged, held_out),
        calibration_tokens=sum(map(len, fitting)),
        eval_tokens=sum(map(len, held_out)),
    )


def cache_bytes(config: ModelConfig) -> int:
    """Of one token's keys and values, at two bytes a number."""
    own = (each for each in config.attention if each.kv_from is None)
    return sum((1 if each.latent else 2) * each.kv_heads * each.head_dim * 2 for each in own)


def fit_latent(
    config: ModelConfig, params: Mapping[str, Any], windows: Windows, size: int
) -> tuple[ModelConfig, dict[str, Any]]:
    """The last quarter of the text is held out to choose the rotary key's width, and then joins the rest."""
    windows, first = _hold_out(windows)
    for done, statistics in enumerate(collect_for_latent(config, params, windows), 1):
        logger.info("Calibrated on window %d of %d", done, len(windows))
        if done == first:
            rotary = best_rotary(config, params, statistics, size, windows[first:])
    logger.info("Fitting a rotary key of %d and a latent of %d", rotary, size - rotary)
    return to_latent(config, params, statistics, size, rotary)


def _hold_out(windows: Windows) -> tuple[Windows, int]:
    """The windows, and the first one that is held out. The last may be too short to judge by alone."""
    total = sum(map(len, windows))
    for first in range(3 * len(windows) // 4, 0, -1):
        if 8 * sum(map(len, windows[first:])) >= total:
            return windows, first
    whole, cut = windows[0], 3 * len(windows[0]) // 4
    return [whole[:cut], whole[:1] + whole[cut:], *windows[1:]], 1


def _check_latent(config: ModelConfig, size: int) -> None:
    if reason := why_no_latent(config):
        raise InvalidConfig(f"{config.family} cannot be converted to a latent cache: {reason}")
    most = 2 * config.num_kv_heads * config.attention[0].head_dim
    if size % 2 or not _LEAST_LATENT <= size <= most:
        raise InvalidConfig(
            f"latent must be an even number from {_LEAST_LATENT} to {most}, not {size}. "
            f"The model now caches {most} numbers for each token and layer"
        )


def _texts(checkpoint: Checkpoint, options: _Options) -> tuple[Windows, Windows]:
    """Text to fit on, and other text to measure on."""
    tokenizer = Tokenizer(checkpoint.folder)
    length = min(evaluation.CONTEXT, checkpoint.config.max_positions)
    to_fit = options.calibration_tokens if options.method == "fit" else 0
    to_hold = 0 if options.eval_text else options.eval_tokens
    given = (
        read_tokens(options.eval_text, tokenizer, options.eval_tokens, least=2) if options.eval_text else []
    )
    if options.calibration:
        tokens = read_tokens(
            options.calibration, tokenizer, to_fit + to_hold, least=_LEAST_TOKENS if to_fit else 2
        )
        cut = len(tokens) * to_fit // (to_fit + to_hold)  # A short file is split in the same proportion.
        cut = min(cut, len(tokens) - 2) if to_hold else cut
        fitting, held_out = (split_windows(part, tokenizer, length) for part in (tokens[:cut], tokens[cut:]))
    else:
        sizes = [[min(length, total - at) for at in range(0, total, length)] for total in (to_fit, to_hold)]
        sampled = _sample(checkpoint, tokenizer, sizes[0] + sizes[1], options.seed)
        fitting, held_out = sampled[: len(sizes[0])], sampled[len(sizes[0]) :]
    return fitting, held_out or split_windows(given, tokenizer, length)


def _sample(checkpoint: Checkpoint, tokenizer: Tokenizer, lengths: list[int], seed: int) -> Windows:
    if not lengths:
        return []
    from jkv.frontend.llm import LLM

    logger.info("Sampling %d tokens from the model", sum(lengths))
    start = (tokenizer.encode("")[:1] if tokenizer.has_text else []) or [*tokenizer.eos_token_ids, 0][:1]
    requests = [
        SamplingParams(max_tokens=length - 1, ignore_eos=True, seed=seed * 2**24 + index)
        for index, length in enumerate(lengths)
    ]
    with LLM(checkpoint.name, max_model_len=max(lengths), max_num_seqs=min(len(lengths), 64)) as llm:
        return [
            start + result.outputs[0].token_ids for result in llm.generate([start] * len(lengths), requests)
        ]
