from pathlib import Path

import pytest

from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.planning.devices import parse_target
from jkv.runtime.mesh import make_mesh
from jkv.uptrain import TrainConfig
from jkv.uptrain.heads import with_kv_heads
from jkv.uptrain.step import Program, Rates
from jkv.userfiles import read_toml


@pytest.mark.compile
def test_the_step_of_an_8b_model_fits_a_tpu_slice():
    config = TrainConfig(**read_toml(Path(__file__).parents[2] / "configs/uptrain/llama-8b.toml"))
    model, target = (
        with_kv_heads(Checkpoint.open("llama-3-8b", weights=False).config, 2),
        parse_target("v6e-16"),
    )
    program = Program.of(config, model, None, make_mesh(target.devices(), config.tensor_parallel_size))
    assert program.dtype == "bfloat16"
    lowered = program.step.lower(program.abstract_state(), {}, program.abstract_batch(config), Rates())
    memory = lowered.compile().memory_analysis()
    print(memory)
    assert 7.8e9 * 4 / 16 < memory.argument_size_in_bytes < 8e9 * 4 / 15  # Each chip holds its share alone.
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < target.chip.memory
