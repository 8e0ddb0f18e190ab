"""`jkv bench kernels`. As `python -m jkv.bench.kernels`, it runs from a checkout with JAX and NumPy alone."""

import argparse
import dataclasses
import importlib.util
import json
import sys
import types
from typing import Any

from jkv.bench.table import table
from jkv.errors import Error, InvalidConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelBench:
    """Checks and times each kernel on the device at hand."""

    heads: int | None = None
    """Query heads on one device. Unset: 32, or 9 on a CPU."""
    kv_heads: int | None = None
    """KV heads on one device. Unset: 8, or 3 on a CPU."""
    head_dim: int | None = None
    """Head size. Unset: 128, or 64 on a CPU."""
    page_size: int = 16
    """Tokens in a page."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value <= 256:
                raise InvalidConfig(f"{name} must be from 1 to 256, not {value}")

    def measure(self, seconds: float = 0.3) -> dict[str, Any]:
        """The report. Each row is timed for about `seconds`."""
        import jax

        from jkv.bench import kernel_timing, kernel_work
        from jkv.runtime.jax_setup import find_devices
        from pallas_kernels.attention.interface import Heads
        from pallas_kernels.formats import FORMATS

        device = find_devices()[0]
        on_cpu = device.platform == "cpu"
        usual, sizes = (
            ((9, 3, 64), kernel_work.CPU_SIZES) if on_cpu else ((32, 8, 128), kernel_work.ACCELERATOR_SIZES)
        )
        query_heads, kv_heads, dim = (
            self.heads or usual[0],
            self.kv_heads or usual[1],
            self.head_dim or usual[2],
        )
        if query_heads % kv_heads or dim % 2:
            raise InvalidConfig(
                f"{query_heads} heads must share {kv_heads} KV heads evenly, and their size be even"
            )
        heads = Heads(kv_heads, query_heads // kv_heads, dim, self.page_size, FORMATS["bfloat16"])
        rows = []
        for row in kernel_timing.time_work(
            kernel_work.all_work(device, heads, sizes), sizes.uncached, seconds
        ):
            rows.append(row)
            if sys.stderr.isatty():
                print(f"\x1b[K{row['op']} {row['shape']}", end="\r", file=sys.stderr, flush=True)
        shape = {"heads": query_heads, "kv_heads": kv_heads, "head_dim": dim, "page_size": self.page_size}
        return {
            "device": device.device_kind,
            "jax": jax.__version__,
            **shape,
            **kernel_timing.summarize(rows),
        }

    def run(self, *, as_json: bool) -> int:
        """Prints the report. The exit status is 1 if a kernel fails its check."""
        report = self.measure()
        print(json.dumps(report, indent=2) if as_json else _describe(report))
        return int(any(row.get("correct") is False for row in report["rows"]))


def _describe(report: dict[str, Any]) -> str:
    cells = [["op", "shape", "kernel", "format", "check", "ms", "bandwidth", "arithmetic"]]
    notes = []
    for row in report["rows"]:
        names = [row["op"], row["shape"], row["kernel"], row["format"]]
        figures = ["failed", "", ""]
        if "error" in row:
            notes.append(f"{', '.join(names)}: {row['error']}")
        else:
            shares = (
                f"{row[name]:.0%}" if row[name] else "" for name in ("bandwidth_share", "arithmetic_share")
            )
            figures = [f"{row['seconds'] * 1e3:.3f}", *shares]
        cells.append([*names, {True: "ok", False: "FAILED", None: ""}[row.get("correct")], *figures])
    limits = report["limits"]
    lines = [
        "{device}, JAX {jax}: {heads} heads of {head_dim}, {kv_heads} KV heads, pages of {page_size}".format(
            **report
        ),
        f"Measured limits: {limits['bytes_per_second'] / 1e9:,.0f} GB/s, "
        f"{limits['operations_per_second'] / 1e9:,.0f} GFLOP/s\n",
        *table(cells, left=5),
        "\nTime of the paged kernel against the same attention on contiguous memory:",
        *(f"  {shape}: {extra:+.1%}" for shape, extra in report["paging_overhead"].items()),
    ]
    return "\n".join(lines + notes)


def _main() -> int:
    parser = argparse.ArgumentParser(description=KernelBench.__doc__)
    for field in dataclasses.fields(KernelBench):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    parser.add_argument("--json", action="store_true")
    flags = vars(parser.parse_args())
    if importlib.util.find_spec("jaxtyping") is None:
        # The kernels only name jaxtyping in annotations, which anything that takes a subscript can fill.
        sys.modules["jaxtyping"] = stand_in = types.ModuleType("jaxtyping")
        vars(stand_in).update(__file__=None, __getattr__=lambda name: tuple)
    try:
        as_json = flags.pop("json")
        return KernelBench(**flags).run(as_json=as_json)
    except Error as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(_main())
