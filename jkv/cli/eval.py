"""`jkv eval`."""

import dataclasses
from pathlib import Path

from jkv.bench import perplexity
from jkv.cli.output import print_json
from jkv.errors import InvalidConfig
from jkv.frontend.llm import LLM
from jkv.options import EngineOptions
from jkv.userfiles import iter_text


def run(
    model: str,
    /,
    *,
    text: Path,
    context: int | None = None,
    windows: int = 32,
    json: bool = False,
    options: EngineOptions,
) -> None:
    """Measure perplexity through the engine, under any engine option.

    Parameters
    ----------
    model
        A hub id or a folder.
    text
        A text file.
    context
        Tokens in each window. Unset: 1,024, or the model's limit if that is less.
    windows
        Most windows to score, from the start of the file.
    json
        Print the figures as JSON.
    """
    if windows < 1 or (context is not None and context < 2):
        raise InvalidConfig("--windows must be at least 1, and --context at least 2")
    if text.is_file() or not text.exists():  # fail before the model loads; a pipe can be read only once
        next(iter_text(text), None)
    with LLM(model, **options.model_dump(exclude_unset=True)) as llm:
        context = context or min(1024, llm.info()["max_model_len"])
        result = perplexity.measure(llm, perplexity.read_windows(llm, text, context, windows))
        size = llm.stats()["kv_bytes_per_token"]
    if json:
        print_json(dataclasses.asdict(result) | {"context": context, "kv_bytes_per_token": size})
    else:
        print(f"perplexity {result.perplexity:.3f} over {result.tokens:,} tokens in {result.windows} windows")
        print(f"the cache takes {size:,} bytes a token")
