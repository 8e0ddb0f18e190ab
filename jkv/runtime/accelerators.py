"""Finds this machine's accelerator from device files and sysfs, whether or not JAX can use it.

`scripts/run` runs this file before anything is installed, so it imports only the standard library.
"""

import os
from pathlib import Path
from typing import NamedTuple

_GOOGLE, _NVIDIA, _AMD = "0x1ae0", "0x10de", "0x1002"  # PCI vendors
# Google's virtual disks and network cards have the same vendor, so a TPU is known by its device id.
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}
_DISPLAY = "0x03"  # the PCI class of NVIDIA's GPUs, with or without a screen
_HEADLESS = ("0x0380", "0x12")  # the PCI classes of AMD's data-center GPUs
_CUDA_13_DRIVER = 580
GPU_SHARE = 0.96


class Accelerator(NamedTuple):
    name: str
    extra: str | None  # the extra of jkv that drives it, if nothing else is missing
    cure: str  # what to do if JAX cannot use it


class _Card(NamedTuple):
    vendor: str
    device: str
    kind: str


def find_accelerator(platforms: str | None, root: Path = Path("/")) -> Accelerator | None:
    """None also if the user chose the CPU, with `platforms` (JAX's setting) or by hiding every GPU."""
    if (platforms or "").split(",")[0] == "cpu":
        return None
    cards = [
        _Card(*(_read(folder / name) for name in ("vendor", "device", "class")))
        for folder in root.glob("sys/bus/pci/devices/*")
    ]
    if any(card.vendor == _GOOGLE and card.device in _TPUS for card in cards):
        cure = f"{_install('tpu')}, and see that no other process holds the TPU"
        return Accelerator("a TPU", "tpu", cure)
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    # Under WSL a GPU has no device file of its own, and Windows supplies the driver's library.
    if any(root.glob("dev/nvidia[0-9]*")) or any(root.glob("usr/lib/wsl/lib/libcuda.so*")):
        driver = _read(root / "sys/module/nvidia/version").partition(".")[0]
        if driver.isdecimal() and int(driver) < _CUDA_13_DRIVER:
            cure = f"update NVIDIA's driver from {driver} to {_CUDA_13_DRIVER} or later, then "
            return Accelerator("an NVIDIA GPU", None, cure + _install("cuda"))
        return Accelerator("an NVIDIA GPU", "cuda", f"{_install('cuda')}, and see that `nvidia-smi` works")
    if any(card.vendor == _NVIDIA and card.kind.startswith(_DISPLAY) for card in cards):
        cure = f"install NVIDIA's driver, {_CUDA_13_DRIVER} or later (a container needs `--gpus all`), then "
        return Accelerator("an NVIDIA GPU", None, cure + _install("cuda"))
    if any(card.vendor == _AMD and card.kind.startswith(_HEADLESS) for card in cards):
        return Accelerator("an AMD GPU", None, "install JAX's ROCm plugin, with which jkv is untested")
    return None


def gpu_share() -> float:
    """How much of a GPU's memory JAX takes: what the user has set, or else nearly all."""
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return float(next(filter(None, map(os.environ.get, names)), GPU_SHARE))


def _install(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in jkv's checkout"


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


if __name__ == "__main__":
    found = find_accelerator(os.environ.get("JAX_PLATFORMS"))
    print((found and found.extra) or "")
