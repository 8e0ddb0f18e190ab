"""The parts of compare_peers.py. Every function that measures returns tokens a second."""
