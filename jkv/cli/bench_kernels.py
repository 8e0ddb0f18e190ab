"""`jkv bench kernels`."""

from jkv.bench.kernels import KernelBench


def run(
    *,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    page_size: int = 16,
    json: bool = False,
) -> int:
    """Check and time the kernels on this device. The exit status is 1 if one fails its check.

    Parameters
    ----------
    heads
        Query heads on one device. Unset: 32, or 9 on a CPU.
    kv_heads
        KV heads on one device. Unset: 8, or 3 on a CPU.
    head_dim
        Head size. Unset: 128, or 64 on a CPU.
    page_size
        Tokens in a page.
    json
        Print the report as JSON.
    """
    return KernelBench(heads=heads, kv_heads=kv_heads, head_dim=head_dim, page_size=page_size).run(
        as_json=json
    )
