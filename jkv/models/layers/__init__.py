"""The Flax modules that serving, training and calibration share: one for each description in `spec.py`."""
