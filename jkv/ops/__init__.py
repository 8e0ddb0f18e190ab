"""Picks each op's kernel for the device."""
