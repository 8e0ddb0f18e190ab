"""Rounds sizes to whole tiles."""


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
