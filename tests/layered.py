"""A test family whose config.json lists each layer's attention, for shapes that no real family has yet."""

from dataclasses import replace

from jkv.models.families import FAMILIES, llama
from tests import tiny


def _read(fields):
    plain = llama.LLAMA.read(fields)
    layer, layers = plain["layers"][0], []
    for changes in fields.values["attention"]:
        dim = changes.get("head_dim", layer.mixer.head_dim)
        layers.append(layer.with_mixer(rope=fields.rope_table().rope(dim, 1)[0], scale=dim**-0.5, **changes))
    return plain | {"layers": tuple(layers)}


def write_model(folder, monkeypatch, attention, **overrides):
    """`attention` has the fields of each layer's `AttentionSpec` that differ from a tiny Llama's."""
    monkeypatch.setitem(FAMILIES, "layered", replace(llama.LLAMA, read=_read))
    return tiny.write_model(folder, model_type="layered", attention=attention, **overrides)
