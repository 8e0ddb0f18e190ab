"""`Client` and `AsyncClient`, which call servers over gRPC. Nothing here imports JAX."""
