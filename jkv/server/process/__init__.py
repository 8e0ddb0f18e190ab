"""Runs the engine in a child process, so that serving callers never takes the engine's GIL."""
