"""The jitted training step, and how its arrays lie on the mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jkv.models.decoder import Decoder, param_specs
from jkv.models.spec import ModelConfig
from jkv.runtime.mesh import DATA, partition_spec
from jkv.uptrain.attention import BLOCKS
from jkv.uptrain.batches import Batch
from jkv.uptrain.config import TrainConfig
from jkv.uptrain.losses import divergences, in_blocks, next_token_losses
from jkv.uptrain.scanning import scanned_hidden
from jkv.uptrain.sharded_ops import ShardedOps

Params = dict[str, Any]

_ATTENTION = {"q", "k", "v", "o", "q_norm", "k_norm"}
_ATTENTION |= {"q_down", "q_down_norm", "kv_down", "latent_norm", "kv_up", "rotary_up"}
# The tokens whose logits a device holds at a time. Each block updates the whole head's gradient.
_LOSS_TOKENS = {"cpu": 512, "gpu": 2048, "tpu": 2048}
# Up to this length a TPU holds all scores and logits, unless `kernels` is xla.
_TPU_DENSE_LENGTH = 2048


class State(NamedTuple):
    params: Params
    optimizer: Any


class Rates(NamedTuple):
    """The optimizer's numbers, which are arguments of the step and not part of its code."""

    learning: Any = 0.0
    weight_decay: Any = 0.0
    clip_norm: Any = 1.0


@dataclass(frozen=True, kw_only=True)
class Program:
    """All that a step's code depends on. Runs that differ in budget, rate or seed share one compile."""

    model: ModelConfig
    teacher: ModelConfig | None
    mesh: Mesh
    dtype: str
    remat: bool
    trainable: str
    optimizer: str
    kernels: str
    distillation_weight: float

    @classmethod
    def of(cls, config: TrainConfig, model: ModelConfig, teacher: ModelConfig | None, mesh: Mesh) -> Program:
        natural = "float32" if mesh.devices.flat[0].platform == "cpu" else "bfloat16"
        shared = config.model_dump(
            include={"remat", "trainable", "optimizer", "kernels", "distillation_weight"}
        )
        dtype = natural if config.dtype == "auto" else config.dtype
        return cls(model=model, teacher=teacher, mesh=mesh, dtype=dtype, **shared)

    def abstract_state(self) -> State:
        """Shapes with their shardings. Optimizer state that has its weight's shape is split like it."""
        params = self._abstract_params(self.model, "float32")

        def placed(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            like = params.get(getattr(path[-1], "key", ""))
            sharding = like.sharding if like and like.shape == leaf.shape else self._sharding((), ())
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return State(params, jax.tree.map_with_path(placed, jax.eval_shape(self._start_optimizer, params)))

    def abstract_teacher(self) -> Params:
        return self._abstract_params(self.teacher, self.dtype) if self.teacher else {}

    def abstract_batch(self, config: TrainConfig) -> Batch:
        """One of plain text."""
        shape = (config.accumulation, config.batch_size, config.sequence_length + 1)
        return Batch(jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self.batch_sharding))

    @property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(None, DATA, None))

    def frozen(self, params: Params) -> list[str]:
        """The names of the weights that never change."""
        return sorted(params.keys() - self._trained(params).keys())

    def start(self, params: Params) -> State:
        return State(params, _jitted(self)[0](params))

    @property
    def step(self) -> Any:
        """(state, teacher's params, batch, rates) -> (state, metrics). It consumes the old state."""
        return _jitted(self)[1]

    @property
    def validate(self) -> Any:
        """(params, teacher's params, batch) -> the next-token loss and, with a teacher, the divergence."""
        return _jitted(self)[2]

    def _step(
        self, state: State, teacher: Params, batch: Batch, rates: Rates
    ) -> tuple[State, dict[str, Array]]:
        trained, passes = self._trained(state.params), len(batch.tokens)

        def gradient(one: Batch) -> tuple[Any, Params]:
            loss = functools.partial(self._loss, teacher=teacher, batch=one)
            return jax.value_and_grad(lambda some: loss(state.params | some), has_aux=True)(trained)

        def accumulate(total: Any, one: Batch) -> tuple[Any, Any]:
            losses, grads = gradient(one)
            return jax.tree.map(lambda a, b: a + b / passes, total, grads), losses

        if passes == 1:  # A loop would hold a second copy of the gradients.
            (loss, parts), grads = gradient(jax.tree.map(lambda x: x[0], batch))
        else:
            grads, losses = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, trained), batch)
            loss, parts = jax.tree.map(jnp.mean, losses)
        updates, optimizer = self._optimizer(rates).update(grads, state.optimizer, trained)
        trained = dict(optax.apply_updates(trained, updates))
        metrics = {
            "loss": loss,
            "gradient_norm": optax.tree.norm(grads),
            "weight_norm": optax.tree.norm(trained),
        }
        return State(state.params | trained, optimizer), metrics | parts

    def _validate(self, params: Params, teacher: Params, batch: Batch) -> dict[str, Array]:
        return jax.tree.map(jnp.mean, jax.lax.map(lambda one: self._losses(params, teacher, one), batch))

    def _loss(self, params: Params, teacher: Params, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """The loss, and its parts if it is a mix."""
        parts, share = self._losses(params, teacher, batch), self.distillation_weight
        if share == 1:
            return parts["kl" if self.teacher else "next_token_loss"], {}
        return share * parts["kl"] + (1 - share) * parts["next_token_loss"], parts

    def _losses(self, params: Params, teacher: Params, batch: Batch) -> dict[str, Array]:
        sequences, length = len(batch.tokens), batch.tokens.shape[1] - 1
        platform = self.mesh.devices.flat[0].platform
        dense = platform == "tpu" and length <= _TPU_DENSE_LENGTH and self.kernels == "auto"
        kernels = None if dense or length <= min(BLOCKS.values()) else self.kernels
        ops = ShardedOps(_positions(length, batch.segments), batch.segments, self.dtype, self.mesh, kernels)
        decoders = [Decoder(self.model, params), *([Decoder(self.teacher, teacher)] if self.teacher else [])]

        def logits(hidden: list[Array]) -> list[Array]:
            return [decoder.logits(x, ops) for decoder, x in zip(decoders, hidden, strict=True)]

        def measure(logits: list[Array], targets: Array) -> dict[str, Array]:
            losses = {"next_token_loss": next_token_losses(logits[0], targets)}
            return losses | ({"kl": divergences(*logits)} if self.teacher else {})

        inputs = batch.tokens[:, :-1]
        hidden = [scanned_hidden(d, inputs, ops) if self.remat else d(inputs, ops)[0] for d in decoders]
        most = max(1, _LOSS_TOKENS[platform] * self.mesh.shape[DATA] // sequences)
        if dense or length <= most:
            losses = measure(logits(hidden), batch.tokens[:, 1:])
        else:
            losses = in_blocks(lambda x, ids: measure(logits(x), ids), hidden, batch.tokens[:, 1:], most=most)
        return {
            name: (x if batch.weights is None else x * batch.weights).mean() for name, x in losses.items()
        }

    def _optimizer(self, rates: Rates) -> optax.GradientTransformation:
        def matrices(params: Any) -> Any:
            return jax.tree.map(lambda x: x.ndim > 1, params)

        rate, decay = rates.learning, rates.weight_decay
        if self.optimizer == "adamw":
            rule = optax.adamw(rate, b2=0.95, weight_decay=decay, mask=matrices)
        else:  # Optax does not scale Adafactor's decay by the rate.
            rule = optax.adafactor(rate, weight_decay_rate=decay * rate, weight_decay_mask=matrices)
        return optax.chain(optax.clip_by_global_norm(rates.clip_norm), rule)

    def _start_optimizer(self, params: Params) -> Any:
        return self._optimizer(Rates()).init(self._trained(params))

    def _trained(self, params: Params) -> Params:
        if self.trainable == "all":
            return params
        return {k: v for k, v in params.items() if k.rpartition(".")[2].removesuffix("_bias") in _ATTENTION}

    def _abstract_params(self, config: ModelConfig, dtype: str) -> Params:
        return {
            spec.name: jax.ShapeDtypeStruct(
                spec.shape, spec.held_as(dtype), sharding=self._sharding(spec.axes, spec.shape)
            )
            for spec in param_specs(config)
        }

    def _sharding(self, axes: Sequence[str | None], shape: Sequence[int]) -> NamedSharding:
        """An axis that the mesh does not divide, such as GPT-2's vocabulary, stays whole."""
        wanted = zip(partition_spec(axes, fsdp=True), shape, strict=True)
        spec = (name if name and size % self.mesh.shape[name] == 0 else None for name, size in wanted)
        return NamedSharding(self.mesh, PartitionSpec(*spec))


def _positions(length: int, segments: Array | None) -> Array:
    """Each document starts at 0, as it would if it were served alone."""
    index = jnp.arange(length)
    if segments is None:
        return index
    starts = jnp.where(jnp.diff(segments, prepend=segments[:, :1]) > 0, index, 0)
    return index - jax.lax.cummax(starts, axis=1)


@functools.lru_cache(maxsize=8)
def _jitted(program: Program) -> tuple[Callable[..., Any], ...]:
    state, whole = jax.tree.map(lambda x: x.sharding, program.abstract_state()), program._sharding((), ())
    return (
        jax.jit(program._start_optimizer, out_shardings=state.optimizer),
        jax.jit(program._step, donate_argnums=0, out_shardings=(state, whole)),
        jax.jit(program._validate, out_shardings=whole),
    )
