"""Finds a hub model in the local cache, or downloads it."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from jkv.errors import ModelError
from jkv.models.families import read_config
from jkv.models.tensors import INDEX, WEIGHTS, weight_files

logger = logging.getLogger(__name__)

HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(@(?P<revision>\w[\w./-]{0,200}))?", re.ASCII)

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Everything but weights that a checkpoint carries. No code or pickle is ever fetched.
TEXT_FILES = (
    *_VOCABULARIES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
)


def no_weights(name: str, files: Iterable[str]) -> ModelError:
    suffixes = {Path(file).suffix for file in files}
    wanted = f"jkv reads safetensors only: {WEIGHTS}, or shards listed in {INDEX}"
    if suffixes & {".bin", ".pt", ".pth", ".ckpt", ".pkl"}:
        return ModelError(
            f"{name} has only pickle weights, which can run code when loaded. {wanted}. "
            "If you trust the source, load it in transformers and call save_pretrained"
        )
    if ".gguf" in suffixes:
        return ModelError(f"{name} has GGUF weights. {wanted}. Use the checkpoint that it was made from")
    return ModelError(f"{name} has no weights. {wanted}")


def snapshot(repo: str, revision: str, *, weights: bool) -> Path:
    """The local folder of a hub model. The network is used only when files are missing from it."""
    cached = _cached(repo, revision)
    usable = cached is not None and (not weights or _has_weights(cached))
    if cached and usable and (not weights or any((cached / name).exists() for name in _VOCABULARIES)):
        return cached
    try:
        return _download(repo, revision, weights)
    except ModelError:
        if cached and usable:
            return cached
        raise


def _cached(repo: str, revision: str) -> Path | None:
    # Follows the documented cache layout, because the library's own lookup imports its HTTP client.
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref = root / "refs" / revision
    folder = root / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
    return folder if (folder / "config.json").is_file() else None


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def _download(repo: str, revision: str, weights: bool) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    def fetch(name: str, revision: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repo, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None

    try:
        config = fetch("config.json", revision)
        if config is None:
            raise ModelError(f"{repo} has no config.json. jkv reads transformers checkpoints in safetensors")
        read_config(config)  # An unsupported model is refused before its gigabytes arrive.
        folder, commit = config.parent, config.parent.name
        for name in TEXT_FILES:
            fetch(name, commit)
        if weights:
            logger.info("Downloading %s", repo)
            if not (fetch(WEIGHTS, commit) or fetch(INDEX, commit)):
                raise no_weights(repo, hub.list_repo_files(repo, revision=commit))
            for file in weight_files(folder):
                fetch(file.name, commit)
        return folder
    except ModelError:
        raise
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated. Accept its terms on its hub page, then set HF_TOKEN or run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{repo} has no revision {revision!r}; check the part after the @") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{repo} is neither a folder nor a model on the hub. Check the spelling; "
            "for a private model, set HF_TOKEN"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise ModelError(
            f"{repo} is not a folder and not in the local cache, and the hub cannot be reached. "
            "Check the network and HF_HUB_OFFLINE, or pass a folder that holds the model"
        ) from error
    except Exception as error:  # The HTTP client's own errors, which differ between releases; a full disk.
        raise ModelError(
            f"downloading {repo} failed: {error}. Check the network and disk, and retry"
        ) from error
