"""A run's folder: its description, Orbax checkpoints and metrics, and the export of a saved step."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
import orbax.checkpoint as ocp

from jkv.errors import InvalidConfig
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.contents import TEXT_FILES
from jkv.models.checkpoints.saving import save_checkpoint
from jkv.models.checkpoints.storage import storage_errors
from jkv.models.decoder import param_specs
from jkv.models.families import config_to_dict, read_config
from jkv.models.spec import ModelConfig
from jkv.uptrain.config import ExportDtype, TrainConfig, learning_rate
from jkv.uptrain.step import Params, State

logger = logging.getLogger(__name__)

VERSION = 2
"""A run keeps the format that it began in.

In 1, each checkpoint held the frozen weights too, a short run's rate never reached its peak, and JSON and
CSV files were plain text.
"""

Inputs = dict[str, str]
"""Digests of the files that a run started from."""

# The saved state and data position mean nothing under another value of these.
_FIXED = (
    *("model", "from_scratch", "tokenizer", "data", "data_weights", "text_field", "seed"),
    *("sequence_length", "batch_size", "accumulation", "trainable", "optimizer", "teacher"),
)
# Settings that older runs did not store, with the values that they ran under.
_LATER_SETTINGS = {"data_weights": None, "isolate_documents": False, "distillation_weight": 1.0}


class Run:
    """On several hosts, all call every method, and the first writes what is not sharded."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().absolute()
        self.source = self.folder / "source"
        self._frozen_folder = self.folder / "frozen"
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
            description: dict[str, Any] = self._description() if self.steps() else {"version": VERSION}
            self.version: int = description["version"]
            self._frozen: list[str] = description.get("frozen", [])
            yield

    def rate(self, config: TrainConfig, step: int) -> float:
        return learning_rate(config, step, least_rise=0) if self.version == 1 else config.rate(step)

    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def begin(
        self,
        config: TrainConfig,
        inputs: Inputs,
        model: ModelConfig,
        text_files: Path,
        dtype: str,
        frozen: Params,
    ) -> None:
        """Keeps all that an export needs, so that it does not depend on the original model."""
        self._frozen = sorted(frozen)
        if self._writes:
            description = {
                "version": VERSION,
                "dtype": dtype,
                "settings": _settings(config),
                "inputs": inputs,
                "frozen": self._frozen,
            }
            (self.folder / "run.json").write_text(json.dumps(description, indent=2) + "\n")
            self.source.mkdir(exist_ok=True)
            (self.source / "config.json").write_text(json.dumps(config_to_dict(model)))
            for name in TEXT_FILES:
                (self.source / name).unlink(missing_ok=True)
                if (text_files / name).exists():
                    (self.source / name).write_bytes((text_files / name).read_bytes())
            self._metrics.write_text("")
        if frozen:
            with ocp.PyTreeCheckpointer() as checkpointer:
                checkpointer.save(self._frozen_folder, frozen, force=True)

    def resume(self, config: TrainConfig, inputs: Inputs, like: State) -> tuple[int, State, dict[str, Any]]:
        """The latest checkpoint, laid out as `like` says, whatever mesh saved it."""
        step, description = self.steps()[-1], self._description()
        before = _LATER_SETTINGS | description["settings"]
        for name, value in _settings(config).items():
            if name in before and before[name] != value:
                change = f"{self.folder} was started with {name} = {before[name]!r}, not {value!r}"
                if name in _FIXED:
                    raise InvalidConfig(f"{change}. Change that back, or choose another output_dir")
                logger.warning("%s; the new value applies after step %d", change, step)
        for name, digest in inputs.items():
            if name == "data" and config.changed_data:
                continue
            if description["inputs"].get(name, digest) != digest:
                remedy = "set changed_data = true" if name == "data" else "choose another output_dir"
                raise InvalidConfig(
                    f"the {name} has changed since {self.folder} was started. Restore it, or {remedy}"
                )
        if step > config.steps:
            raise InvalidConfig(f"{self.folder} is at step {step}, past the budget's {config.steps} steps")
        items = {name: _restoring(tree) for name, tree in self._changing(like).items()}
        saved = self._restore(step, **items, position=ocp.args.JsonRestore())
        frozen = self._restore_frozen(_restoring({name: like.params[name] for name in self._frozen}))
        if self._writes and self._metrics.exists():  # Later steps will run again.
            with self._metrics.open("rb+") as file:
                file.truncate(sum(map(len, itertools.islice(file, step))))
        return step, State(saved["params"] | frozen, saved["optimizer"]), saved["position"]

    def save(self, step: int, state: State, position: dict[str, Any]) -> None:
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in self._changing(state).items()}
        self._manager.save(step, args=ocp.args.Composite(**items, position=ocp.args.JsonSave(position)))

    def delete(self, steps: list[int]) -> None:
        for step in steps:
            self._manager.delete(step)

    def log(self, metrics: dict[str, float]) -> None:
        if self._writes:
            with self._metrics.open("a") as file:
                file.write(json.dumps(metrics) + "\n")

    def export(
        self, out: str | os.PathLike[str], step: int | None, dtype: str, *, overwrite: bool = False
    ) -> None:
        steps = self.steps()
        if not steps or step not in (None, *steps):
            which = "yet" if step is None else f"at step {step}; its steps are {steps}"
            raise InvalidConfig(f"{self.folder} has no checkpoint {which}")
        dtype = self._description()["dtype"] if dtype == "auto" else dtype
        model = read_config(self.source / "config.json")
        trained = {spec.name for spec in param_specs(model)}.difference(self._frozen)
        params = self._restore(step or steps[-1], params=_on_host(trained))["params"]
        params |= self._restore_frozen(_on_host(self._frozen))
        if self._writes:
            save_checkpoint(out, model, params, text_files=self.source, dtype=dtype, overwrite=overwrite)

    def _changing(self, state: State) -> dict[str, Any]:
        frozen = set(self._frozen)
        params = {name: value for name, value in state.params.items() if name not in frozen}
        return state._replace(params=params)._asdict()

    def _restore_frozen(self, args: Any) -> Params:
        if not self._frozen:
            return {}
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                return checkpointer.restore(self._frozen_folder, args=args)
        except Exception as error:
            raise InvalidConfig(
                f"cannot restore {self._frozen_folder}, which every checkpoint needs: {str(error)[:300]}"
            ) from error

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
        for pattern in ("source", "model", "frozen", "metrics.jsonl", "checkpoints/*"):
            if found := next(self.folder.glob(pattern), None):
                raise InvalidConfig(f"training would overwrite {found}; choose another output_dir")

    def _lock(self, file: Any) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidConfig(f"another process is training in {self.folder}") from None
        except OSError as error:  # Some network file systems have no locks.
            logger.debug("cannot lock %s: %s", self.folder, error)


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: int | None = None,
    dtype: ExportDtype = "auto",
) -> None:
    """Writes a saved step of the run in the folder `run` as a model to serve.

    By default that is the latest step, in the dtype of the model that the run started from.
    """
    if dtype not in get_args(ExportDtype):
        raise InvalidConfig(f"dtype must be one of {', '.join(get_args(ExportDtype))}, not {dtype!r}")
    opened = Run(Path(run))
    with opened.opened(training=False):
        opened.export(out, step, dtype)


def _restoring(like: Any) -> Any:
    return ocp.args.PyTreeRestore(like, restore_args=ocp.checkpoint_utils.construct_restore_args(like))


def _on_host(names: Iterable[str]) -> Any:
    return ocp.args.PyTreeRestore(restore_args={name: ocp.RestoreArgs(np.ndarray) for name in names})


def _settings(config: TrainConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude={"output_dir"})


def digest_inputs(files: Iterable[Path], model: Checkpoint, teacher: Checkpoint | None) -> Inputs:
    """Large files are sampled: enough to notice that one was made again, and quick on a large corpus."""
    data = hashlib.sha256()
    for path in files:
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
