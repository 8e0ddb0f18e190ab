"""What the families with experts share: their sizes, and the usual ways of storing them."""

from collections.abc import Callable
from typing import Any

from jkv.models.families.base import MLP, Form
from jkv.models.families.fields import MAX_EXPERTS, Fields
from jkv.models.spec import RouterSpec


def read_router(
    fields: Fields, *count_keys: str, active_key: str = "num_experts_per_tok", **rest: Any
) -> RouterSpec:
    """`count_keys` are the family's names for the number of experts. `rest` are fields of the result."""
    experts = fields.size(fields.spelling(*count_keys), most=MAX_EXPERTS)
    return RouterSpec(experts=experts, active=fields.size(active_key, most=experts), **rest)


def qwen_sparse_layers(fields: Fields) -> Callable[[int], bool]:
    """Says whether the layer at an index has experts."""
    step, dense = fields.size("decoder_sparse_step", 1), fields.numbers("mlp_only_layers", [])
    return lambda index: index not in dense and (index + 1) % step == 0


def one_tensor_each(module: str, *matrices: str, **others: str) -> Form:
    """`matrices` name each expert's gate, up and down. `others` are whole names of other parameters."""
    stored = zip(MLP, matrices or [f"{name}_proj" for name in MLP], strict=True)
    return Form({f"experts_{name}": f"{module}.{{}}.{matrix}.weight" for name, matrix in stored} | others)


def fused(module: str, first: str = "gate_up_proj", down: str = "down_proj", **others: str) -> Form:
    """One tensor for all the experts' gates and ups, and one for their downs, as transformers 5 has them."""
    stored = {"gate": first, "up": first, "down": down}
    names = {f"experts_{name}{end}": f"{module}.{stored[name]}{end}" for name in MLP for end in ("", "_bias")}
    return Form(names | others)
