"""Which models can have their KV heads merged, or made into a latent. `jkv convert` and `jkv plan` ask."""

from jkv.models.spec import ModelConfig


def why_heads_cannot_merge(config: ModelConfig) -> str | None:
    """Merging folds a linear map for each head into the weights, so nothing else may act on a head."""
    if config.recurrent:
        return "it has recurrent layers"
    if any(spec.latent for spec in config.attention):
        return "it already caches a latent in place of KV heads"
    if len({(each.heads, each.kv_heads, each.kv_from) for each in config.attention}) > 1:
        return "its layers differ in heads or share a cache"
    for spec in config.attention:
        if spec.sink_logits:
            return "its heads have learned sink logits"
        if spec.gated:
            return "its query projection also holds gates"
        if spec.value_norm:
            return "it normalizes each head's values"
        if spec.qk_norm and spec.rope and spec.rope.dim < spec.head_dim:
            return "it normalizes keys that RoPE turns only in part"
    return None


def why_no_latent(config: ModelConfig) -> str | None:
    """A latent also needs keys that are linear in the layer's input, and scores that ignore the mean key."""
    if reason := why_heads_cannot_merge(config):
        return reason
    if any(spec.qk_norm for spec in config.attention):
        return "it normalizes each head's keys"
    if any(spec.soft_cap for spec in config.attention):
        return "its attention scores have a soft cap"
    if config.long_context:
        return "its RoPE has two sets of frequencies"
    return None
