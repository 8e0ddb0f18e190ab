"""Engine options: spelled the same as keyword, `--flag` and TOML key."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from jkv.settings import Settings
from jkv.userfiles import MAX_CONFIG_CHARS, read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_JINJA = re.compile(r"\{[{%]")


class EngineOptions(Settings):
    """How the engine runs a model. A bad value raises `InvalidConfig`."""

    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Precision of weights and pages. float32 makes everything float32."""
    quantization: Literal["int8", "int4"] | None = None
    """Quantize the weights while loading."""
    quantize_activations: bool = False
    """On a CPU, multiply int4 and int8 weights by 8-bit activations."""
    adapter: str | None = Field(None, min_length=1)
    """A PEFT LoRA to merge while loading: a folder, a storage URL or a hub id."""
    kv_cache_dtype: Literal["auto", "int8", "fp8", "int4"] = "auto"
    """Page format; auto follows dtype."""
    kv_calibration: Path | None = None
    """Text to calibrate quantized pages on."""
    page_size: Literal[16, 32, 64, 128, 256] = 16
    """Tokens in a page."""
    num_pages: int | None = Field(None, ge=1)
    """Pages in the pool. Unset: from memory_utilization, or up to 2 GiB on a CPU."""
    memory_utilization: float = Field(0.9, gt=0, le=1)
    """Share of a device's memory that the engine may use."""
    max_model_len: int | None = Field(None, ge=2, le=2**24)
    """Longest prompt plus output. Unset: the model's limit (more with sinks), or what the pool holds."""
    max_num_seqs: int | None = Field(None, ge=1, le=4096)
    """Sequences that run at once. Unset: 256, 64 on a CPU, 4 with sparse pages, or as many states as fit."""
    max_num_batched_tokens: int | None = Field(None, ge=1, le=2**16)
    """Tokens computed in one step. Unset: 2048, or 512 on a CPU."""
    prefix_caching: bool = True
    """Reuse the pages of prefixes seen before."""
    speculative_model: str | None = None
    """A draft model, or "ngram" to draft from the text so far."""
    num_speculative_tokens: int | None = Field(None, ge=1, le=15)
    """Fix the draft length. Unset: it adapts to acceptance and load."""
    window: int | None = Field(None, ge=1, le=2**24)
    """Attend to this many latest tokens only."""
    sink_tokens: int = Field(0, ge=0, le=2**24)
    """With a window, also attend to this many first tokens."""
    stride: int | None = Field(None, ge=2, le=2**24)
    """With a window, also attend to every k-th token behind it."""
    host_cache_bytes: ByteSize = ByteSize(0)
    """Host memory for pages evicted from the pool, such as 4GiB."""
    disk_cache_dir: Path | None = None
    """Folder for pages evicted from host memory. It survives a restart."""
    disk_cache_bytes: ByteSize = ByteSize(10 * 2**30)
    """Most bytes kept in disk_cache_dir."""
    sparse_pages: int | None = Field(None, ge=1, le=2**24)
    """Keep long contexts on the host and attend to this many predicted pages. Approximate."""
    tensor_parallel_size: int = Field(1, ge=1)
    """Devices to shard weights and pages over."""
    data_parallel_size: int = Field(1, ge=1, le=64)
    """Replicas of the engine, each on devices of its own. The other options apply to each."""
    kernels: Literal["auto", "xla", "reference"] = "auto"
    """xla runs no Pallas or C++ kernel, to get round a bad one. reference is slower still, and simplest."""
    load_format: Literal["auto", "dummy"] = "auto"
    """dummy makes random weights, so the model may be a config.json or a shape such as llama-3-8b."""
    chat_template: str | None = None
    """A file with a Jinja template for chats, or the template itself. Unset: the model's own."""
    default_chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, unless a request sets them."""

    @field_validator("chat_template", mode="before")
    @classmethod
    def _template_source(cls, value: object) -> object:
        """Reads the file now, so that a mistake is found before the model loads."""
        if isinstance(value, Path) or (isinstance(value, str) and not _JINJA.search(value)):
            name, value = value, read_text(value, max_chars=MAX_CONFIG_CHARS)
            if not _JINJA.search(value):
                raise ValueError(f"{name} does not hold a Jinja template")
        return value

    @field_validator("speculative_model", "adapter", mode="before")
    @classmethod
    def _path_or_name(cls, value: object) -> object:
        return str(value) if isinstance(value, Path) else value

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.num_speculative_tokens and not self.speculative_model:
            raise ValueError("num_speculative_tokens needs speculative_model")
        if self.adapter and self.load_format == "dummy":
            raise ValueError("adapter cannot be combined with load_format=dummy")
        if self.kv_calibration and self.kv_cache_dtype == "auto":
            raise ValueError("kv_calibration needs a quantized kv_cache_dtype")
        if (
            not self.disk_cache_dir
            and self.disk_cache_bytes != EngineOptions.model_fields["disk_cache_bytes"].default
        ):
            raise ValueError("disk_cache_bytes needs disk_cache_dir")
        if (self.host_cache_bytes or self.disk_cache_dir) and not self.prefix_caching:
            raise ValueError("host_cache_bytes and disk_cache_dir need prefix_caching")
        # Sparse pages depend on how the text was split into steps, so they can be neither shared nor drafted.
        for name in ("prefix_caching", "host_cache_bytes", "disk_cache_dir", "speculative_model"):
            if self.sparse_pages and name in self.model_fields_set and getattr(self, name):
                raise ValueError(f"sparse_pages cannot be combined with {name}")
        return self
