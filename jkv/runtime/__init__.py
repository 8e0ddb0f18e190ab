"""Runs steps on the device: commands, the compiled programs behind them, and the memory that they use."""
