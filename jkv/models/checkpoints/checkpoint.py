"""Finds a model by name, and says what it holds."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import reprlib
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jkv.errors import ModelError
from jkv.models.checkpoints import digests, hub
from jkv.models.checkpoints.contents import (
    ADAPTER_CONFIG,
    TEXT_FILES,
    has_adapter,
    no_config,
    no_weights,
    read_template,
)
from jkv.models.checkpoints.quantization import Quantization
from jkv.models.checkpoints.storage import (
    AnyPath,
    access_advice,
    read_json,
    storage_errors,
    storage_path,
)
from jkv.models.checkpoints.tensors import list_tensors, weight_files
from jkv.models.families import read_config
from jkv.models.spec import ModelConfig

if TYPE_CHECKING:  # These import JAX, which opening a plain checkpoint does not wait for.
    from jkv.models.checkpoints.adapters import Adapter
    from jkv.models.checkpoints.matching import Match

# Stands for dummy weights in a fingerprint. Raise the number with any change to their values.
_DUMMY = f"dummy 1, drawn by NumPy {np.__version__}"
# In a wheel, then in a source tree.
_SHAPE_FOLDERS = (Path(__file__).parent / "shapes", Path(__file__).parents[3] / "configs" / "models")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    """Local, with the tokenizer and generation config files."""
    config: ModelConfig
    files: tuple[AnyPath, ...] = ()
    """The safetensors files, which may be remote; none if opened without weights."""
    dummy: bool = False
    """Its weights are random."""
    adapter: Adapter | None = None
    """It is merged as the weights are read. `config` is that of the result."""
    base_config: ModelConfig | None = None
    """With an adapter, the config that the files go with."""

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], *, weights: bool = True, adapter: str | None = None
    ) -> Checkpoint:
        """Opens a folder, a storage URL or a hub id (`owner/name`, with an optional `@revision`).

        Without `weights`, also a config file or the name of a shipped shape. `adapter` is named in the same
        ways. If `model` is itself an adapter, it brings its base model.
        """
        name = os.fspath(model)
        with storage_errors(name):
            source = _locate(name, weights)
            own = _adapter_in(name, source)
            if own and adapter:
                raise ModelError(f"{name} already has an adapter, so it cannot take {adapter} too")
            if own and not ((source / "config.json").exists() and (not weights or weight_files(source))):
                found = cls._base_of(own, weights)
            else:
                found = cls._plain(name, source, weights)
        if adapter:
            with storage_errors(adapter):
                if not (own := _adapter_in(adapter, _locate(adapter, weights=False))):
                    raise ModelError(f"{adapter} is no PEFT adapter: it has no {ADAPTER_CONFIG}")
        return replace(found._with(own) if own else found, name=name)._with_schemes()

    @classmethod
    def _plain(cls, name: str, source: AnyPath, weights: bool) -> Checkpoint:
        if not source.is_dir():
            if weights:
                raise ModelError(f"{name} is a file; pass the folder with config.json and safetensors")
            return cls(name, _local(source.parent), read_config(source))
        if not (source / "config.json").exists():
            raise no_config(name)
        config = read_config(source / "config.json")
        files = weight_files(source) if weights else []
        if weights and not files:
            raise no_weights(name, (file.name for file in source.iterdir()))
        for file in files:
            if not file.exists():
                raise ModelError(f"{name} lacks {file.name}, which its index lists. Download or copy it")
        return cls(name, _local(source), config, tuple(files))

    @classmethod
    def _base_of(cls, adapter: Adapter, weights: bool) -> Checkpoint:
        name = adapter.base
        try:
            with storage_errors(name):
                source = _locate(name, weights)
                if _adapter_in(name, source):
                    raise ModelError(f"{name} has an adapter too")
                return cls._plain(name, source, weights)
        except ModelError as error:
            raise ModelError(
                f"{adapter.name} is an adapter whose base model cannot be used: {error}. "
                f"If that is elsewhere, pass it as the model, with adapter={adapter.name}"
            ) from error

    def _with(self, adapter: Adapter) -> Checkpoint:
        """An adapter may have been trained with other tokens or another chat template, so its files win."""
        folder, config = _temporary_folder(), adapter.adapted(self.config)
        with storage_errors(adapter.name):
            theirs = {name: file for name in TEXT_FILES if (file := adapter.file.parent / name).exists()}
            whole = "tokenizer.json" in theirs or "vocab.json" in theirs
            kept = ("config.json", "generation_config.json") if whole else ("config.json", *TEXT_FILES)
            ours = {name: file for name in kept if (file := self.folder / name).exists()}
            for name, file in (ours | theirs).items():
                (folder / name).write_bytes(file.read_bytes())
            if template := read_template(adapter.file.parent) or read_template(self.folder):
                _write_template(folder, template)
        return replace(self, folder=folder, config=config, adapter=adapter, base_config=self.config)

    def _with_schemes(self) -> Checkpoint:
        """Notes which matrices are quantized. Merging an adapter into one leaves it in floats."""
        config, adapter = self.config, self.adapter
        if not (Quantization(config) or adapter):
            return self
        from jkv.models.checkpoints.matching import expected_schemes, schemes_of

        schemes = schemes_of(self.matches()) if self.files else expected_schemes(config)
        changed = adapter.updates(config) if adapter else ()
        kept = {name: scheme for name, scheme in schemes.items() if name not in changed}
        return replace(self, config=replace(config, schemes=kept))

    @classmethod
    def open_dummy(cls, model: str | os.PathLike[str]) -> Checkpoint:
        """Opens what `open` does without weights, as a model with random ones."""
        found = cls.open(model, weights=False)
        folder = found.folder
        # The files beside a shape, or beside a config under another name, are not this model's.
        is_shape = found.name in shapes() and not Path(found.name).exists()
        with storage_errors(found.name):
            path = storage_path(found.name)
            if is_shape or (path.name != "config.json" and path.exists() and not path.is_dir()):
                folder = _temporary_folder()
                values = json.loads(found.config.source_json) | {"vocab_size": found.config.vocab_size}
                (folder / "config.json").write_text(json.dumps(values))
        return cls(found.name, folder, found.config, dummy=True)

    def matches(self) -> list[Match]:
        """Where each parameter lies, in the files or among the whole tensors of the adapter."""
        from jkv.models.checkpoints.matching import by_name, match, table_names, tie_tables

        base, name = self.base_config or self.config, self.name
        found = by_name(name, base, (tensor for file in self.files for tensor in list_tensors(file)))
        embed, head = table_names(base)
        if base.tied_head:
            tie_tables(name, base, found)
            if embed in found and not self.config.tied_head:
                found[head] = found[embed]
        if self.adapter:
            found, name = found | self.adapter.replacements(base), f"{name} with adapter {self.adapter.name}"
        return match(name, self.config, found)

    def fingerprint(self, thorough: bool = True) -> str:
        """A hash of the config, the weights' content and any adapter.

        It reads the files whole, unless they are the hub's. If not `thorough`, it reads a sample of each:
        enough to tell two trainings apart, but not to vouch for stored pages.
        """
        files = (
            [_DUMMY] if self.dummy else map(digests.sha256 if thorough else digests.sample_sha256, self.files)
        )
        parts = [json.loads(self.config.source_json), self.config.num_kv_heads, *files]
        if self.adapter:
            parts += [self.adapter.settings.values, digests.sha256(self.adapter.file)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def shapes() -> dict[str, Path]:
    """The shipped config files of well-known models, by name."""
    folder = next(filter(Path.is_dir, _SHAPE_FOLDERS), _SHAPE_FOLDERS[0])
    return {file.stem: file for file in sorted(folder.glob("*.json"))}


def _locate(name: str, weights: bool) -> AnyPath:
    path = storage_path(name)
    if name and path.exists():
        return path
    if "://" in name:  # A store may hide what the caller is not allowed to read.
        raise ModelError(f"{name} does not exist{access_advice(name)}")
    if name in shapes():
        if weights:
            raise ModelError(
                f"{name} is only a shape, for `jkv plan` or load_format=dummy. "
                "Pass a hub id or a folder with weights"
            )
        return shapes()[name]
    match = hub.HUB_ID.fullmatch(name)
    if not match or ".." in name or name.endswith(".json"):
        raise ModelError(
            f"{reprlib.repr(name) if len(name) > 500 else repr(name)} does not exist, and is no hub id"
        )
    try:
        return hub.snapshot(match["repo"], match["revision"] or "main", weights=weights)
    except ModelError as error:
        if weights or "/" in name:
            raise
        raise ModelError(f"{error}. The shipped shapes are {', '.join(shapes())}") from error


def _adapter_in(name: str, source: AnyPath) -> Adapter | None:
    if not (source.is_dir() and has_adapter(name, lambda file: (source / file).exists())):
        return None
    from jkv.models.checkpoints.adapters import Adapter

    return Adapter.open(name, source)


def _write_template(folder: Path, template: Any) -> None:
    """In the file that wins over any other template there. A list has several, each with a name."""
    if isinstance(template, str):
        (folder / "chat_template.jinja").write_text(template, "utf-8")
        return
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def _local(folder: AnyPath) -> Path:
    if isinstance(folder, Path):
        return folder
    copy = _temporary_folder()
    for name in ("config.json", *TEXT_FILES):
        if (folder / name).exists():
            (copy / name).write_bytes((folder / name).read_bytes())
    return copy


def _temporary_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="jkv-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
