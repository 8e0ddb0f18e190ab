"""Everything between a caller and the token-level engine. Nothing here imports JAX until a model loads."""
