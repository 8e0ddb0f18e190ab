"""jkv's device kernels, each beside its plain JAX reference. Internal: this is no public API."""
