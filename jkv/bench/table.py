"""Plain tables, with no dependency: `python -m jkv.bench.kernels` has none to use."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], *, left: int) -> list[str]:
    """Lines with the first `left` columns flush left and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if i < left else '>'}{widths[i]}}" for i, cell in enumerate(row)).rstrip()
        for row in rows
    ]
