"""Finding an accelerator, in folders that imitate /dev and /sys."""

import functools

import jax
import pytest

import jkv
from jkv import uptrain
from jkv.bench.serving_limit import measure_limits
from jkv.cli import main
from jkv.errors import InvalidConfig
from jkv.runtime import jax_setup
from jkv.runtime.accelerators import find_accelerator


def card(vendor, device, kind, slot=4):
    values = {"vendor": vendor, "device": device, "class": kind}
    return {f"sys/bus/pci/devices/0000:00:0{slot}.0/{name}": f"{value}\n" for name, value in values.items()}


def driver(version):
    return {"dev/nvidia3": "", "dev/nvidiactl": "", "sys/module/nvidia/version": f"{version}\n"}


V6E = card("0x1ae0", "0x006f", "0xff0000")
H100 = card("0x10de", "0x2330", "0x030200")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives jkv a machine with these files, on which JAX found only the CPU under this setting."""
    jax.devices()  # JAX starts first, so that a change of setting starts nothing
    root, before = tmp_path / "root", jax.config.jax_platforms
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(jax_setup, "find_accelerator", functools.partial(find_accelerator, root=root))

    def machine(files, platforms=None):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        jax.config.update("jax_platforms", platforms)
        jax_setup._warn_of_unused_accelerator.cache_clear()
        return root

    yield machine
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    ("files", "extra", "words"),
    [
        (V6E, "tpu", ["a TPU", "pip install '.[tpu]'"]),
        (H100 | driver("580.65.06"), "cuda", ["NVIDIA", "pip install '.[cuda]'"]),
        ({"dev/nvidia0": ""}, "cuda", ["pip install '.[cuda]'"]),
        ({"dev/dxg": "", "usr/lib/wsl/lib/libcuda.so.1": ""}, "cuda", ["pip install '.[cuda]'"]),
        (H100 | driver("550.54.15"), None, ["from 550 to 580", "pip install '.[cuda]'"]),
        (H100, None, ["install NVIDIA's driver", "--gpus all"]),
        (card("0x1002", "0x74a1", "0x120000"), None, ["AMD", "ROCm"]),
    ],
    ids=["tpu", "gpu", "container", "wsl", "old driver", "no driver", "amd"],
)
def test_an_unused_accelerator_is_named_once_with_its_cure(files, extra, words, machine, caplog):
    assert find_accelerator(None, machine(files)).extra == extra
    assert jax_setup.find_devices() == jax_setup.find_devices() == jax.devices()
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert all(word in record.message for word in words)


@pytest.mark.parametrize(
    "files",
    [
        {},
        card("0x1ae0", "0x0042", "0x020000") | card("0x1ae0", "0x001f", "0x010802", slot=5),
        card("0x10de", "0x22b2", "0x060400"),
        card("0x1002", "0x1638", "0x030000") | {"dev/kfd": "", "dev/accel/accel0": "", "dev/dxg": ""},
        {"sys/bus/pci/devices/0000:00:04.0/vendor": "0x1ae0\n"},
    ],
    ids=["bare", "cloud network card and disk", "nvidia bridge", "laptop", "missing files"],
)
def test_other_hardware_is_no_accelerator(files, machine, caplog):
    machine(files)
    jax_setup.find_devices()
    assert not caplog.records


@pytest.mark.parametrize(
    ("platforms", "visible", "warns"),
    [("cpu", "0", False), (None, "", False), (None, "-1", False), ("", "0", True), ("cuda,cpu", "0", True)],
)
def test_only_choosing_the_cpu_silences_it(platforms, visible, warns, machine, monkeypatch, caplog):
    machine(H100, platforms)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    jax_setup.find_devices()
    assert bool(caplog.records) == warns


def test_an_accelerator_in_use_is_no_news(machine, monkeypatch, caplog):
    machine(V6E)
    monkeypatch.setattr(jax, "devices", lambda: [type("Device", (), {"platform": "tpu"})])
    assert jax_setup.find_devices()[0].platform == "tpu"
    assert not caplog.records


def test_a_backend_that_does_not_start_is_an_error_with_the_cure(machine, monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend 'tpu': already in use")

    machine(V6E, "tpu,cpu")
    monkeypatch.setattr(jax, "devices", fail)
    with pytest.raises(InvalidConfig, match=r"already in use.*no other process.*JAX_PLATFORMS=cpu"):
        jax_setup.find_devices()


class Warned(Exception):
    """Ends a command at its warning, before it compiles anything."""


def train(model, text):
    sizes = {"tokens": 64, "sequence_length": 16, "batch_size": 8}
    uptrain.train(uptrain.TrainConfig(model=model, data=text, output_dir=text.parent / "run", **sizes))


ENTRANCES = {
    "LLM": lambda model, text: jkv.LLM(model),
    "generate": lambda model, text: main(["generate", "Hello", "--model", model]),
    "plan": lambda model, text: main(["plan", model]),
    "bench kernels": lambda model, text: main(["bench", "kernels"]),
    "bench --limits": lambda model, text: measure_limits(),
    "convert": lambda model, text: uptrain.convert(model, text.parent / "out", kv_heads=1),
    "perplexity": uptrain.perplexity,
    "train": train,
}


@pytest.mark.parametrize("name", ENTRANCES)
def test_everything_that_computes_warns(name, machine, monkeypatch, tiny_llama, tmp_path):
    def warning(message, *values):
        raise Warned(message % values)

    machine(V6E)
    monkeypatch.setattr(jax_setup.logger, "warning", warning)
    (tmp_path / "text.txt").write_text("Some words. " * 40)
    with pytest.raises(Warned, match="a TPU that JAX cannot use"):
        ENTRANCES[name](str(tiny_llama), tmp_path / "text.txt")
