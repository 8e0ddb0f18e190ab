"""The settings of a training run: the keys of `jkv uptrain`'s TOML file."""

import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from jkv.settings import Settings


class TrainConfig(Settings):
    """One training run. A bad value raises `InvalidConfig`."""

    model: str
    """The hub id or folder to start from."""
    from_scratch: bool = False
    """Start from random weights; `model` then needs only its config.json."""
    tokenizer: str | None = None
    """A hub id or folder to take the tokenizer from. Unset: the model's."""
    output_dir: Path
    """Holds checkpoints, metrics and exports. A run resumes from what it finds there."""

    data: tuple[Path, ...] = Field(min_length=1)
    """Text files, and .jsonl files with one document a line."""
    text_field: str = "text"
    """The key of a JSONL record that holds its text."""
    tokens: int | None = Field(None, ge=1, le=10**15)
    """The budget, rounded up to whole steps."""
    pretraining_tokens: int | None = Field(None, ge=1, le=10**15)
    """In place of tokens: how many the model was pre-trained on."""
    share: float = Field(0.05, gt=0, le=1)
    """The budget as a share of pretraining_tokens."""
    sequence_length: int = Field(1024, ge=2, le=2**20)
    """Tokens in a sequence."""
    batch_size: int = Field(8, ge=1, le=2**20)
    """Sequences in one pass, over all devices."""
    accumulation: int = Field(1, ge=1, le=2**16)
    """Passes whose gradients make one step."""

    teacher: str | None = None
    """Distil from this model, usually the original. Unset: the next-token loss."""
    trainable: Literal["all", "attention"] = "all"
    """Which weights change."""
    optimizer: Literal["adamw", "adafactor"] = "adamw"
    """Adafactor keeps almost no state, and its learning rate is relative to each weight's size."""
    learning_rate: float = Field(3e-4, gt=0)
    """The peak rate."""
    warmup: float = Field(0.1, ge=0, le=1)
    """Share of the steps over which the rate rises to its peak."""
    decay: Literal["cosine", "linear", "none"] = "cosine"
    """How the rate then falls to a tenth of its peak."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled decay of the matrices."""
    clip_norm: float = Field(1.0, ge=0)
    """Largest global norm of the gradients; 0 does not clip."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Of the data order, and of the weights from scratch."""

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Precision of the products; trained weights stay float32. auto: float32 on a CPU, else bfloat16."""
    remat: bool = True
    """Loop over the layers and recompute each in the backward pass, to save memory and compile time."""
    tensor_parallel_size: int = Field(1, ge=1)
    """Devices on the mesh's model axis. The rest shard the batch and the weights."""
    checkpoint_every: int = Field(500, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int | None = Field(None, ge=1)
    """Delete all but this many of the latest. Unset: keep all."""

    @field_validator("data", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | Path) else value

    @field_validator("model", "tokenizer", "teacher", mode="before")
    @classmethod
    def _path_as_name(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("output_dir", mode="before")
    @classmethod
    def _local(cls, value: Any) -> Any:
        if "://" in str(value):
            raise ValueError("must be a folder, not a URL; mount the bucket to use one")
        return value

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.tokens is None) == (self.pretraining_tokens is None):
            raise ValueError("state the budget as either tokens or pretraining_tokens")
        if self.tokens and self.share != TrainConfig.model_fields["share"].default:
            raise ValueError("share needs pretraining_tokens, not tokens")
        return self

    @property
    def tokens_per_step(self) -> int:
        """Over all devices and accumulated passes."""
        return self.sequence_length * self.batch_size * self.accumulation

    @property
    def steps(self) -> int:
        """The budget in steps."""
        budget = self.tokens or round(self.share * (self.pretraining_tokens or 0))
        return max(1, -(-budget // self.tokens_per_step))

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 1."""
        rise = round(self.warmup * self.steps)
        if step <= rise:
            return self.learning_rate * step / rise
        done = (step - rise) / (self.steps - rise)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1}[self.decay]
        return self.learning_rate * (0.1 + 0.9 * left)
