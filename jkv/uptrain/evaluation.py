"""Perplexity through the dense decoder, in float32."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jkv.errors import InvalidConfig
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.loading import read_params
from jkv.models.decoder import Decoder
from jkv.models.dense import DenseOps
from jkv.models.spec import ModelConfig
from jkv.runtime.jax_setup import find_devices
from jkv.text.tokenizer import Tokenizer
from jkv.uptrain.corpus import Corpus
from jkv.uptrain.losses import next_token_losses
from jkv.userfiles import File

CONTEXT = 1024

Windows = list[list[int]]


def perplexity(model: str | os.PathLike[str], text: File, *, max_tokens: int = 2**16) -> float:
    """Perplexity on the start of a text, table or folder, in separate windows of up to 1,024 tokens."""
    checkpoint = Checkpoint.open(model)
    find_devices()  # warns of an accelerator that goes unused
    tokenizer = Tokenizer(checkpoint.folder)
    tokens = read_tokens(text, tokenizer, max_tokens, least=2)
    windows = split_windows(tokens, tokenizer, min(CONTEXT, checkpoint.config.max_positions))
    return window_perplexity(checkpoint.config, host_params(checkpoint), windows)


def host_params(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """JAX aligns each array, so that a CPU device can later share it. A copy would double the memory."""
    return {spec.name: np.asarray(jnp.asarray(array)) for spec, array in read_params(checkpoint)}


def read_tokens(text: File, tokenizer: Tokenizer, count: int, *, least: int) -> list[int]:
    tokens = Corpus([text], tokenizer).head(max(count, 0))
    if len(tokens) < least:
        raise InvalidConfig(f"{text} gives {len(tokens)} tokens, and at least {least} are needed")
    return tokens


def split_windows(tokens: list[int], tokenizer: Tokenizer, length: int) -> Windows:
    """Each starts with BOS if the tokenizer adds one: such models do badly without it."""
    start = tokenizer.encode("")[:1]
    tokens = tokens[len(start) :] if tokens[: len(start)] == start else tokens
    size = length - len(start)
    return [start + tokens[at : at + size] for at in range(0, len(tokens), size)]


def padded(windows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The windows at one length, so that they share one compile, and which of their tokens are real."""
    lengths = np.array([len(window) for window in windows])
    real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(real.shape, np.int32)
    tokens[real] = np.concatenate(windows)
    return tokens, real


def window_perplexity(
    config: ModelConfig, params: Mapping[str, Any], windows: Sequence[Sequence[int]]
) -> float:
    """Over every token of each window but its first."""
    params = jax.device_put(dict(params))
    tokens, real = padded(windows)
    losses = np.stack([_losses(config, params, row) for row in tokens])
    return float(np.exp(losses[real[:, 1:]].mean(dtype=np.float64)))


@functools.partial(jax.jit, static_argnums=0)
def _losses(config: ModelConfig, params: dict[str, Array], tokens: Array) -> Array:
    decoder, ops = Decoder(config, params), DenseOps(jnp.arange(len(tokens)))
    return next_token_losses(decoder.logits(decoder(tokens, ops)[0][:-1], ops), tokens[1:])
