"""Sequences and the one scheduler that changes them."""
