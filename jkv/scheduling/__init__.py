"""Sequences, admission, preemption, forks, beams and proposers."""
