"""Speculative verification: which drafted tokens stand, and the token after them."""
