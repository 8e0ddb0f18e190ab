"""Speculative decoding: how many tokens to draft, and the proposers that draft them."""
