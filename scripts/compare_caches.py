"""Compares the ways to a smaller cache: what each saves, and what it costs in perplexity, recall and speed.

    python -m scripts.compare_caches OUT --texts A B --rows original original+int4 fit:1 latent:128+int8

A row is `original`, METHOD:KV_HEADS or latent:SIZE, with any page format after a plus. No model is trained.
OUT keeps the converted models and the finished rows, so the same command resumes. Run nothing else meanwhile.
"""

import argparse
import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import jkv
from jkv import uptrain
from jkv.bench import perplexity, recall
from scripts.experiments import Rows, alternate, command_line, print_table, timed

_PAGE, _ROUNDS = 16, 9


class Cache(contextlib.AbstractContextManager):
    """One row's engine. The windows that it scores stay in its pool, and decoding is timed after them."""

    def __init__(self, args: argparse.Namespace, row: str) -> None:
        conversion, _, pages = row.partition("+")
        count = len(args.texts) * args.windows
        self.args, self.llm = (
            args,
            jkv.LLM(
                converted(args, conversion),
                kv_cache_dtype=pages or "auto",
                max_model_len=args.context,
                max_num_seqs=count,
                num_pages=(count + 1) * args.context // _PAGE,
            ),
        )
        self.windows = [perplexity.read_windows(self.llm, t, args.context, args.windows) for t in args.texts]
        self.perplexities = [perplexity.measure(self.llm, each).perplexity for each in self.windows]

    def __exit__(self, *_: object) -> None:
        self.llm.close()

    def speed(self) -> float:
        # One token past a page's end, so that a cached prompt leaves only decode steps.
        prompts = [window[: 1 - 2 * _PAGE] for each in self.windows for window in each]
        params = jkv.SamplingParams(max_tokens=_PAGE, temperature=0, ignore_eos=True)
        seconds, results = timed(self.llm.generate, prompts, params)
        if any(result.cached_tokens != self.args.context - 2 * _PAGE for result in results):
            raise jkv.Error("a text is too short or a window was evicted, so this would time prefill too")
        return len(prompts) * _PAGE / seconds

    def recalled(self) -> recall.Recall:
        args = self.args
        fillers = perplexity.read_windows(self.llm, args.texts[0], args.context, args.recall_contexts)
        return recall.measure(self.llm, fillers, args.context, args.recall_contexts)


def converted(args: argparse.Namespace, conversion: str) -> str:
    if conversion == "original":
        return args.model
    method, size = conversion.split(":")
    folder = args.out / f"{method}-{size}"
    if not (folder / "config.json").exists():
        shape = {"latent": int(size)} if method == "latent" else {"kv_heads": int(size), "method": method}
        uptrain.convert(args.model, folder, calibration=args.calibration, eval_tokens=64, **shape)
    return str(folder)


def measure(args: argparse.Namespace, results: dict[str, Any]) -> Rows:
    """Speed is over the original's, with which each row takes turns. The original's own recall comes last."""
    with contextlib.ExitStack() as stack:
        original = functools.cache(lambda: stack.enter_context(Cache(args, "original")))
        for row in sorted(args.rows, key="original".__eq__):
            if row not in results["rows"]:
                with original() if row == "original" else Cache(args, row) as cache:
                    sides = {"row": cache.speed, "original": original().speed}
                    speed, facts = alternate(sides, _ROUNDS)["ratios"]["original"], cache.recalled()
                    results["rows"][row] = {
                        "Bytes a token": cache.llm.stats()["kv_bytes_per_token"],
                        **{
                            text.name: value
                            for text, value in zip(args.texts, cache.perplexities, strict=True)
                        },
                        f"Recalled of {facts.facts}": facts.recalled,
                        "Decode speed": speed,
                    }
                (args.out / "results.json").write_text(json.dumps(results, indent=1))
            yield {"Cache": row} | results["rows"][row]


def plot(rows: list[dict[str, Any]], file: Path) -> None:
    """A panel for each figure against the bytes, with a colour for each method and a mark for each format."""
    from matplotlib.figure import Figure

    names, colours, legend = list(rows[0])[2:], {}, {}
    figure = Figure(figsize=(1.5 + 3 * len(names), 3.4), layout="constrained")
    for index, (panel, name) in enumerate(zip(figure.subplots(1, len(names)), names, strict=True)):
        for row in rows:
            conversion, _, pages = row["Cache"].partition("+")
            method = conversion.partition(":")[0]
            colour, mark = (
                colours.setdefault(method, f"C{len(colours)}"),
                {"": "o", "int4": "^"}.get(pages, "s"),
            )
            label = f"{method} {pages}".strip()
            [legend[label]] = panel.plot(row["Bytes a token"], row[name], mark, color=colour)
        is_text = index < len(names) - 2
        panel.set(title=f"Perplexity on {name}" if is_text else name, xlabel="Bytes a token", xlim=(0, None))
        panel.locator_params(axis="x", nbins=3)
        panel.set_yscale("log" if is_text else "linear")
    figure.legend(legend.values(), legend.keys(), loc="outside right upper")
    figure.savefig(file, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", nargs="+", required=True)
    parser.add_argument("--texts", nargs="+", type=Path, required=True, help="facts are planted in the first")
    parser.add_argument("--calibration", type=Path, help="unset: each conversion samples from the model")
    parser.add_argument("--context", type=int, default=4096, help="a multiple of 16")
    parser.add_argument("--windows", type=int, default=2, help="of each text")
    parser.add_argument("--recall-contexts", type=int, default=4)
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    file, settings = args.out / "results.json", {k: str(v) for k, v in vars(args).items() if k != "rows"}
    results = json.loads(file.read_text()) if file.exists() else {"settings": settings, "rows": {}}
    if results["settings"] != settings:
        parser.error(f"{args.out} holds results with other settings")
    plot(print_table(measure(args, results)), args.out / "caches.png")


if __name__ == "__main__":
    main()
