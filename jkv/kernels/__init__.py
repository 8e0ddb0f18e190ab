"""Picks and checks the kernels for a device. `cpu/` holds the C++ ones."""
