"""Sweeps conversion method, KV heads, training budget and seed, then writes a table and plots.

    python -m scripts.uptrain_study configs/uptrain/study-scratch.toml OUT --text FILE

Each result is saved as it arrives, and the same command resumes. The documented studies read the WikiText-2
validation split (Salesforce/wikitext on the Hugging Face hub). Without --text, the script reads Python's own
reference manual, which needs no download.
"""

import argparse
import functools
import hashlib
import json
import logging
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

import jkv
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.saving import save_checkpoint
from jkv.models.families import config_from_dict, config_to_dict
from jkv.models.spec import ModelConfig
from jkv.settings import Settings
from jkv.text.tokenizer import Tokenizer
from jkv.uptrain import TrainConfig, train
from jkv.uptrain.calibration import LayerStatistics, collect
from jkv.uptrain.conversion import cache_bytes, fit_latent
from jkv.uptrain.corpus import Corpus
from jkv.uptrain.evaluation import host_params, read_tokens, split_windows, window_perplexity
from jkv.uptrain.heads import merge_heads, with_kv_heads
from jkv.userfiles import read_text, read_toml
from scripts.uptrain_report import shape_of, write_plots, write_table

VERSION = 1


class Study(Settings):
    model: str | dict[str, Any]
    """A checkpoint; or the contents of a config.json, to pre-train on bytes once for each seed."""
    methods: tuple[Literal["fit", "fit-neighbours", "mean", "first", "random"], ...] = Field(min_length=1)
    """fit-neighbours is fit without the choice of groups."""
    kv_heads: tuple[int, ...] = Field(min_length=1)
    latents: tuple[int, ...] = ()
    """Sizes of latent caches. Each is a method of its own, such as latent-128."""
    budgets: tuple[float, ...] = (0,)
    """Below 1, shares of pretraining_tokens; otherwise tokens."""
    seeds: tuple[int, ...] = (0,)
    pretraining_tokens: int | None = Field(None, ge=1)
    context: int = Field(1024, ge=2)
    """Tokens in a sequence of training, calibration and evaluation."""
    calibration_tokens: int = Field(8192, ge=256)
    eval_tokens: int = Field(2048, ge=2)
    train: dict[str, Any] = Field(default_factory=dict)
    """Keys of `jkv uptrain`, for every run."""
    speed_sequences: int = Field(32, ge=1)
    speed_context: int = Field(1000, ge=48)

    @model_validator(mode="after")
    def _budgets(self) -> Self:
        if min(self.budgets, default=-1) < 0:
            raise ValueError("budgets needs at least one value, and none below 0")
        shares = any(0 < budget < 1 for budget in self.budgets)
        if (shares or isinstance(self.model, dict)) and not self.pretraining_tokens:
            raise ValueError("shares, and a model to pre-train, need pretraining_tokens")
        return self

    def tokens(self, budget: float) -> int:
        return round(budget * (self.pretraining_tokens or 0) if budget < 1 else budget)


class Cell(NamedTuple):
    """Beside the conversions, `method` is "original" or "scratch" for the two controls."""

    method: str
    kv_heads: int
    budget: float
    seed: int

    @property
    def name(self) -> str:
        return f"{self.method}-kv{self.kv_heads}-budget{self.budget:g}-seed{self.seed}"


class Folder:
    """A study's text, results and models."""

    def __init__(self, path: Path, study: Study, text: str) -> None:
        self.path, self.study = path, study
        # The sweep may grow between runs. Nothing that a finished result rests on may change.
        fixed = study.model_dump(mode="json", exclude={"methods", "kv_heads", "latents", "budgets", "seeds"})
        identity = {"version": VERSION, "text": hashlib.sha256(text.encode()).hexdigest(), **fixed}
        file = path / "results.json"
        self.results = (
            json.loads(file.read_text()) if file.exists() else identity | {"cells": {}, "speed": {}}
        )
        if changed := [key for key, value in identity.items() if self.results.get(key) != value]:
            raise jkv.InvalidConfig(f"{path} holds a study with another {changed[0]}; choose another folder")
        path.mkdir(parents=True, exist_ok=True)
        first, last = len(text) // 20, len(text) * 9 // 10
        for name, part in ("calibration", text[:first]), ("train", text[first:last]), ("eval", text[last:]):
            (path / f"{name}.txt").write_text(part, "utf-8")

    def record(self, kind: str, key: str, value: Any) -> None:
        print(key, value, flush=True)
        self.results[kind][key] = value
        (self.path / "results.tmp").write_text(json.dumps(self.results, indent=1))
        (self.path / "results.tmp").replace(self.path / "results.json")

    def train(self, name: str, model: Path | str, tokens: int, seed: int, **more: Any) -> Path:
        run, kept = self.path / "runs" / name, self.path / "models" / name
        if not kept.exists():
            fixed = {"model": model, "output_dir": run, "data": self.path / "train.txt", "tokens": tokens}
            values = self.study.train | fixed | {"sequence_length": self.study.context, "seed": seed} | more
            kept.parent.mkdir(exist_ok=True)
            train(TrainConfig(**values)).rename(kept)
            shutil.rmtree(run / "checkpoints")
        return kept


class Original:
    """One seed's starting model, with what all its conversions share."""

    def __init__(self, folder: Folder, seed: int) -> None:
        self.folder, self.study, self.seed = folder, folder.study, seed
        model = self.study.model
        if isinstance(model, dict):
            shape = write_byte_model(folder.path / "shapes" / "original", model)
            tokens = self.study.pretraining_tokens or 0
            model = str(folder.train(f"pretrained-seed{seed}", shape, tokens, seed, from_scratch=True))
        self.checkpoint = Checkpoint.open(model)
        self.config, self.tokenizer = self.checkpoint.config, Tokenizer(self.checkpoint.folder)
        self.held_out = self._windows("eval", self.study.eval_tokens)
        self._latents: dict[str, tuple[ModelConfig, dict[str, Any]]] = {}

    def cells(self) -> list[Cell]:
        study, own = self.study, self.config.num_kv_heads
        cells = [Cell("original", own, budget, self.seed) for budget in sorted({0, *study.budgets})]
        for heads in study.kv_heads:
            with_kv_heads(self.config, heads)
            cells += [Cell(method, heads, b, self.seed) for method in study.methods for b in study.budgets]
            if isinstance(study.model, dict):
                cells.append(Cell("scratch", heads, max(study.budgets), self.seed))
        cells += [Cell(f"latent-{size}", 1, b, self.seed) for size in study.latents for b in study.budgets]
        # With one group there is nothing to choose.
        return [cell for cell in cells if (cell.method, cell.kv_heads) != ("fit-neighbours", 1)]

    def measure(self, cell: Cell) -> dict[str, Any]:
        tokens = self.study.tokens(cell.budget)
        start = self.folder.path / "models" / cell._replace(budget=0).name
        more: dict[str, Any] = {}
        if cell.method == "scratch":  # It gets as many tokens in all as the longest uptraining.
            shape = config_to_dict(with_kv_heads(self.config, cell.kv_heads))
            start = write_byte_model(self.folder.path / "shapes" / f"kv{cell.kv_heads}", shape)
            tokens, more = tokens + (self.study.pretraining_tokens or 0), {"from_scratch": True}
        elif cell.method == "original":
            start = self.checkpoint.folder
        elif tokens and not (start / "config.json").exists():
            save_checkpoint(start, *self.converted(cell), text_files=self.checkpoint.folder)
        if tokens:
            # Another seed, so that uptraining does not replay the first batches of pre-training.
            seed = cell.seed if more else cell.seed + 2**16
            trained = Checkpoint.open(self.folder.train(cell.name, start, tokens, seed, **more))
            config, params = trained.config, host_params(trained)
        else:
            config, params = self.converted(cell)
        return cell._asdict() | {
            "perplexity": window_perplexity(config, params, self.held_out),
            "cache_bytes": cache_bytes(config),
            "epochs": tokens / self._epoch_tokens if tokens else 0,
        }

    def converted(self, cell: Cell) -> tuple[ModelConfig, dict[str, Any]]:
        params = host_params(self.checkpoint)
        if cell.method == "original":
            return self.config, params
        if cell.method.startswith("latent-"):
            if cell.method not in self._latents:
                size = int(cell.method.removeprefix("latent-"))
                self._latents[cell.method] = fit_latent(self.config, params, self._calibration, size)
            return self._latents[cell.method]
        method: Any = cell.method.removesuffix("-neighbours")
        fitted = {"statistics": self._statistics, "regroup": cell.method == "fit"} if method == "fit" else {}
        params = merge_heads(self.config, params, cell.kv_heads, method, seed=cell.seed, **fitted)
        return with_kv_heads(self.config, cell.kv_heads), params

    @functools.cached_property
    def _statistics(self) -> list[LayerStatistics]:
        return collect(self.config, host_params(self.checkpoint), self._calibration)

    @functools.cached_property
    def _calibration(self) -> list[list[int]]:
        return self._windows("calibration", self.study.calibration_tokens)

    @functools.cached_property
    def _epoch_tokens(self) -> int:
        return sum(len(ids) for *_, ids in Corpus([self.folder.path / "train.txt"], self.tokenizer).pieces())

    def _windows(self, part: str, count: int) -> list[list[int]]:
        """Spread over the whole part, so that no single article decides."""
        tokens = read_tokens(self.folder.path / f"{part}.txt", self.tokenizer, 2**24, least=count)
        windows = split_windows(tokens, self.tokenizer, self.study.context)
        wanted = -(-count // self.study.context)
        return [windows[index * len(windows) // wanted] for index in range(wanted)]


def write_byte_model(folder: Path, config: dict[str, Any]) -> Path:
    """A config.json, and a tokenizer with a token for each byte and one for the end of a text."""
    letters = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    vocab = {token: index for index, token in enumerate([*letters, "<|endoftext|>"])}
    config = config | {"vocab_size": len(vocab), "eos_token_id": len(letters)}
    config_from_dict(config)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("")
    return folder


def measure_quality(folder: Folder) -> None:
    for seed in folder.study.seeds:
        original = Original(folder, seed)
        for cell in original.cells():
            if cell.name not in folder.results["cells"]:
                folder.record("cells", cell.name, original.measure(cell))


def measure_speed(folder: Folder) -> None:
    """Speed depends on the shape alone, so one model is served for each: the best trained one."""
    original = Original(folder, folder.study.seeds[0])
    ranked = sorted(folder.results["cells"].items(), key=lambda item: item[1]["perplexity"])
    for cell in original.cells():
        if (shape := shape_of(cell.method, cell.kv_heads)) in folder.results["speed"]:
            continue
        alike = (name for name, each in ranked if shape_of(each["method"], each["kv_heads"]) == shape)
        trained = (folder.path / "models" / name for name in alike)
        with tempfile.TemporaryDirectory() as spare:
            model = next(filter(Path.exists, trained), Path(spare))
            if model == Path(spare):
                quickest = cell._replace(method="mean") if cell.method.startswith("fit") else cell
                save_checkpoint(model, *original.converted(quickest), text_files=original.checkpoint.folder)
            folder.record("speed", shape, decode_speed(model, folder.study, original.tokenizer.vocab_size))


def decode_speed(model: Path, study: Study, vocab_size: int) -> float:
    """Output tokens a second, the median of five runs whose prompts are already in the prefix cache."""
    # One token past a page's end, so that a cached prompt leaves only decode steps.
    length = (study.speed_context - 17) // 16 * 16 + 1
    steps, count = 2 * (study.speed_context - length) + 1, study.speed_sequences
    prompts = np.random.default_rng(0).integers(vocab_size, size=(count, length)).tolist()
    params = jkv.SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True)
    pages = 2 * count * -(-(length + steps) // 16)
    rates = []
    with jkv.LLM(str(model), max_num_seqs=count, max_model_len=length + steps, num_pages=pages) as llm:
        llm.generate(prompts, params)
        for _ in range(5):
            started = time.perf_counter()
            results = llm.generate(prompts, params)
            rates.append(sum(r.usage.completion_tokens for r in results) / (time.perf_counter() - started))
            if any(result.cached_tokens != length - 1 for result in results):
                raise jkv.Error("the prompts were not cached, so this would time prefill too")
    return statistics.median(rates)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--text", type=Path, help="split 5:85:10 for calibration, training and evaluation")
    parser.add_argument("--only", choices=["quality", "speed"], help="speed wants an otherwise idle machine")
    args = parser.parse_args(argv)
    if args.text:
        text = read_text(args.text)
    else:
        from pydoc_data.topics import topics

        # Its topics quote each other, and no paragraph may be in two parts.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    folder = Folder(args.out, Study(**read_toml(args.config)), text)
    if args.only != "speed":
        measure_quality(folder)
    if args.only != "quality":
        measure_speed(folder)
    if folder.results["cells"]:
        print(write_table(folder.results, folder.path))
        write_plots(folder.results, folder.path)


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("jkv.uptrain").setLevel(logging.INFO)
    try:
        main()
    except jkv.Error as error:
        sys.exit(f"error: {error}")
