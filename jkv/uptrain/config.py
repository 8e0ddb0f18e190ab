"""The settings of a training run: the keys of `jkv uptrain`'s TOML file."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from jkv.settings import Settings

ExportDtype = Literal["auto", "float32", "bfloat16", "float16"]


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
    """Text files, and tables with a document or a chat in each row. Each entry may be a folder or a glob."""
    data_weights: tuple[Annotated[float, Field(gt=0)], ...] | None = None
    """The proportions in which the entries of data are mixed. Unset: they are read one after another."""
    text_field: str = "text"
    """The column of a table that holds the text."""
    changed_data: bool = False
    """Resume although the data's files have changed, as after a bad row was mended."""
    isolate_documents: bool = False
    """A token attends only to its own document."""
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

    validation_data: tuple[Path, ...] = ()
    """Held-out files, of the same kinds as data."""
    validation_tokens: int = Field(2**16, ge=1, le=2**28)
    """How much of their start to measure on."""
    validate_every: int = Field(100, ge=1)
    """Steps between validations. The last step is always validated."""

    teacher: str | None = None
    """Distil from this model, usually the original. Unset: the next-token loss."""
    distillation_weight: float = Field(1.0, gt=0, le=1)
    """The share of the loss that is the KL divergence from the teacher. The rest is the next-token loss."""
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
    kernels: Literal["auto", "xla"] = "auto"
    """auto: JAX's flash attention on a TPU or GPU, where it can. xla: blocks of plain XLA everywhere."""
    tensor_parallel_size: int = Field(1, ge=1)
    """Devices on the mesh's model axis. The rest shard the batch and the weights."""
    checkpoint_every: int = Field(500, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int | None = Field(None, ge=1)
    """Delete all but this many of the latest. Unset: keep all."""
    export_dtype: ExportDtype = "auto"
    """Of the trained model. auto: that of the model that the run started from."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard. Needs the tensorboard extra."""

    @field_validator("data", "validation_data", mode="before")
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

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.data_weights is not None and len(self.data_weights) != len(self.data):
            raise ValueError(f"data_weights needs one number for each of the {len(self.data)} in data")
        for name, needed in (
            ("distillation_weight", "teacher"),
            ("validation_tokens", "validation_data"),
            ("validate_every", "validation_data"),
        ):
            if getattr(self, name) != TrainConfig.model_fields[name].default and not getattr(self, needed):
                raise ValueError(f"{name} needs {needed}")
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
        return learning_rate(self, step, least_rise=1)


def learning_rate(config: TrainConfig, step: int, least_rise: int) -> float:
    """Runs of the first format could rise for no step at all, and then never ran at the peak."""
    rise = max(round(config.warmup * config.steps), least_rise)
    if step <= rise:
        return config.learning_rate * step / rise
    done = (step - rise) / (config.steps - rise)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1}[config.decay]
    return config.learning_rate * (0.1 + 0.9 * left)
