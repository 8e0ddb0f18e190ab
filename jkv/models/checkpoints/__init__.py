"""Finds, reads and writes checkpoints: in folders, on the hub and in object stores."""
