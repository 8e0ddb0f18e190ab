"""Ragged paged attention: one op for decode, prefill chunks and mixed steps."""
