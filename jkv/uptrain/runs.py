"""A run's folder: its description, Orbax checkpoints and metrics, and the export of a saved step."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jkv.errors import InvalidConfig
from jkv.models.checkpoints.checkpoint import Checkpoint, read_config, storage_errors
from jkv.models.checkpoints.hub import TEXT_FILES
from jkv.models.checkpoints.saving import save_checkpoint
from jkv.models.decoder import param_specs
from jkv.models.families import config_to_dict
from jkv.models.spec import ModelConfig
from jkv.uptrain.config import TrainConfig
from jkv.uptrain.data import Position
from jkv.uptrain.step import State

logger = logging.getLogger(__name__)

VERSION = 1

Inputs = dict[str, str]
"""Digests of the files that a run started from."""

# The saved state and data position mean nothing under another value of these.
_FIXED = (
    *("model", "from_scratch", "tokenizer", "data", "text_field", "seed"),
    *("sequence_length", "batch_size", "accumulation", "trainable", "optimizer", "teacher"),
)


class Run:
    """On several hosts, all call every method, and the first writes what is not sharded."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        self.source = self.folder / "source"
        self._metrics = self.folder / "metrics.jsonl"
        self._writes = jax.process_index() == 0

    @contextlib.contextmanager
    def opened(self, *, training: bool) -> Iterator[None]:
        with storage_errors(self.folder), contextlib.ExitStack() as stack:
            if training:
                self._check_ownership()
                self.folder.mkdir(parents=True, exist_ok=True)
                if self._writes:
                    self._lock(stack.enter_context((self.folder / "lock").open("a")))
            elif not (self.folder / "checkpoints").is_dir():
                raise InvalidConfig(f"{self.folder} holds no training run")
            options = ocp.CheckpointManagerOptions(
                enable_async_checkpointing=False, create=training, cleanup_tmp_directories=training
            )
            self._manager = stack.enter_context(
                ocp.CheckpointManager(self.folder / "checkpoints", options=options)
            )
            yield

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def begin(
        self, config: TrainConfig, inputs: Inputs, model: ModelConfig, text_files: Path, dtype: str
    ) -> None:
        """Keeps all that an export needs, so that it does not depend on the original model."""
        if self._writes:
            description = {
                "version": VERSION,
                "dtype": dtype,
                "settings": _settings(config),
                "inputs": inputs,
            }
            (self.folder / "run.json").write_text(json.dumps(description, indent=2) + "\n")
            self.source.mkdir(exist_ok=True)
            (self.source / "config.json").write_text(json.dumps(config_to_dict(model)))
            for name in TEXT_FILES:
                (self.source / name).unlink(missing_ok=True)
                if (text_files / name).exists():
                    (self.source / name).write_bytes((text_files / name).read_bytes())
            self._metrics.write_text("")

    def resume(self, config: TrainConfig, inputs: Inputs, like: State) -> tuple[int, State, Position]:
        """The latest checkpoint, laid out as `like` says, whatever mesh saved it."""
        step, description = self.steps()[-1], self._description()
        before = description["settings"]
        for name, value in _settings(config).items():
            if name in before and before[name] != value:
                change = f"{self.folder} was started with {name} = {before[name]!r}, not {value!r}"
                if name in _FIXED:
                    raise InvalidConfig(f"{change}. Change that back, or choose another output_dir")
                logger.warning("%s; the new value applies after step %d", change, step)
        for name, digest in inputs.items():
            if description["inputs"].get(name, digest) != digest:
                raise InvalidConfig(
                    f"the {name} has changed since {self.folder} was started. "
                    "Restore it, or choose another output_dir"
                )
        if step > config.steps:
            raise InvalidConfig(f"{self.folder} is at step {step}, past the budget's {config.steps} steps")
        items = {
            name: ocp.args.PyTreeRestore(tree, restore_args=ocp.checkpoint_utils.construct_restore_args(tree))
            for name, tree in like._asdict().items()
        }
        saved = self._restore(step, **items, position=ocp.args.JsonRestore())
        if self._writes and self._metrics.exists():  # Later steps will run again.
            with self._metrics.open("rb+") as file:
                file.truncate(sum(map(len, itertools.islice(file, step))))
        return step, State(saved["params"], saved["optimizer"]), Position(**saved["position"])

    def save(self, step: int, state: State, position: Position) -> None:
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in state._asdict().items()}
        self._manager.save(
            step, args=ocp.args.Composite(**items, position=ocp.args.JsonSave(position._asdict()))
        )

    def delete(self, steps: list[int]) -> None:
        for step in steps:
            self._manager.delete(step)

    def log(self, metrics: dict[str, float]) -> None:
        if self._writes:
            with self._metrics.open("a") as file:
                file.write(json.dumps(metrics) + "\n")

    def export(self, out: str | os.PathLike[str], step: int | None, *, overwrite: bool = False) -> None:
        steps = self.steps()
        if not steps or step not in (None, *steps):
            which = "yet" if step is None else f"at step {step}; its steps are {steps}"
            raise InvalidConfig(f"{self.folder} has no checkpoint {which}")
        dtype, model = self._description()["dtype"], read_config(self.source / "config.json")
        on_host = {spec.name: ocp.RestoreArgs(restore_type=np.ndarray) for spec in param_specs(model)}
        saved = self._restore(step or steps[-1], params=ocp.args.PyTreeRestore(restore_args=on_host))
        if self._writes:
            save_checkpoint(
                out, model, saved["params"], text_files=self.source, dtype=dtype, overwrite=overwrite
            )

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax and TensorStore raise many kinds, bare Exception among them.
            raise InvalidConfig(
                f"cannot restore {self.folder}/checkpoints/{step}: {str(error)[:300]}. "
                "If it is damaged, delete it to fall back on the one before"
            ) from error

    def _description(self) -> dict[str, Any]:
        file = self.folder / "run.json"
        try:
            description = json.loads(file.read_text())
            newer = description["version"] > VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidConfig(f"{file} is damaged: {error}") from None
        if newer:
            raise InvalidConfig(
                f"a newer jkv wrote {self.folder} (format {description['version']}); upgrade jkv"
            )
        return description

    def _check_ownership(self) -> None:
        """A run overwrites these names, so they must be its own."""
        if (self.folder / "run.json").exists():
            self._description()
            return
        for pattern in ("source", "model", "metrics.jsonl", "checkpoints/*"):
            if found := next(self.folder.glob(pattern), None):
                raise InvalidConfig(f"training would overwrite {found}; choose another output_dir")

    def _lock(self, file: Any) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidConfig(f"another process is training in {self.folder}") from None
        except OSError as error:  # Some network file systems have no locks.
            logger.debug("cannot lock %s: %s", self.folder, error)


def export(run: str | os.PathLike[str], out: str | os.PathLike[str], *, step: int | None = None) -> None:
    """Writes a saved step of the run in the folder `run` as a model to serve. By default the latest."""
    opened = Run(Path(run))
    with opened.opened(training=False):
        opened.export(out, step)


def _settings(config: TrainConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude={"output_dir"})


def digest_inputs(config: TrainConfig, model: Checkpoint, teacher: Checkpoint | None) -> Inputs:
    """Large files are sampled: enough to notice that one was made again, and quick on a large corpus."""
    data = hashlib.sha256()
    for path in config.data:
        size = path.stat().st_size
        data.update(size.to_bytes(8))
        with storage_errors(path), path.open("rb") as file:
            for offset in range(0, size, max(size // 64, 2**16)):
                file.seek(offset)
                data.update(file.read(2**16))
    models = {"model": model, "teacher": teacher}
    return {name: each.fingerprint(thorough=False) for name, each in models.items() if each} | {
        "data": data.hexdigest()
    }
