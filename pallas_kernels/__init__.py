"""jkv's device kernels, most beside their plain JAX references. Internal: this is no public API."""
