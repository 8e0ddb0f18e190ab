"""`jkv eval`."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from jkv.cli.output import print_json
from jkv.errors import InvalidConfig
from jkv.frontend.backend import ThreadBackend, load_core
from jkv.frontend.data_parallel import start_backend
from jkv.frontend.llm import LLM
from jkv.options import EngineOptions

_CONTEXT, _RECALL_CONTEXTS = 1024, 10


def run(
    model: str,
    /,
    *,
    text: Path,
    text_field: str = "text",
    context: int | None = None,
    windows: int = 32,
    reference: str | None = None,
    recall: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    recall_contexts: int | None = None,
    json: bool = False,
    options: EngineOptions,
) -> None:
    """Measure perplexity, divergence from a reference and recall through the engine, under any option.

    Parameters
    ----------
    model
        A hub id or a folder.
    text
        A text file, or a table such as JSONL or Parquet with a document in each row.
    text_field
        The column of a table that holds the text.
    context
        Tokens in each window. Unset: 1,024, or the model's limit if that is less.
    windows
        Most windows to score, from the start of the file.
    reference
        Also report the KL divergence from this model, and how often their likeliest tokens agree. It runs
        without quantization or any other option that changes its predictions, so it may be MODEL itself.
    recall
        Also plant facts in the text and ask for them, in contexts of each of these lengths.
    recall_contexts
        Contexts at each length. Each holds five facts. Unset: 10.
    json
        Print the figures as JSON.
    """
    # These import SciPy and pyarrow, which --help does not need.
    from jkv.bench import divergence, perplexity
    from jkv.bench import recall as facts
    from jkv.tables.documents import Documents, find_paths

    lengths = recall or []
    if recall_contexts is None:
        recall_contexts = _RECALL_CONTEXTS
    elif not lengths:
        raise InvalidConfig("--recall-contexts needs --recall")
    if min(windows, recall_contexts) < 1 or min([2 if context is None else context, *lengths]) < 2:
        raise InvalidConfig("--windows and --recall-contexts must be at least 1, and each length at least 2")
    if reference and options.data_parallel_size > 1:
        raise InvalidConfig("--reference runs on one replica, so leave out data_parallel_size")
    first = find_paths(text)[0]
    if os.path.isfile(first) or (not os.path.exists(first) and str(first) != "-"):
        next(Documents(first, text_field).pieces(), None)  # fails before the model loads
    elif lengths:
        raise InvalidConfig("--recall reads the text again, so it cannot come from a pipe")
    if (longest := max([context or 0, *lengths])) > _CONTEXT and not options.max_model_len:
        options = options.replace(max_model_len=longest)  # so that the pool is large enough

    with contextlib.ExitStack() as stack:
        guide = None
        if reference:  # It loads first, because the model's pool takes the memory that is left.
            guide = divergence.load_reference(reference, options, context, _CONTEXT)
            stack.callback(guide.close)
        backend = start_backend(functools.partial(load_core, model), options)
        llm = stack.enter_context(LLM(backend))
        if longest > (limit := backend.info.max_model_len):
            raise InvalidConfig(f"{longest:,} tokens do not fit in max_model_len, which is {limit:,}")
        context = context or min(_CONTEXT, limit, guide.info.max_model_len if guide else limit)
        scored = perplexity.read_windows(llm, text, context, windows, text_field)
        report: dict[str, Any] = {"context": context, "kv_bytes_per_token": llm.stats()["kv_bytes_per_token"]}
        for length in lengths:  # first, since only it can still refuse the text
            fillers = perplexity.read_windows(llm, text, length, recall_contexts, text_field)
            result = facts.measure(llm, fillers, length, recall_contexts)
            report.setdefault("recall", []).append(dataclasses.asdict(result))
        if guide:
            assert isinstance(backend, ThreadBackend)
            for part in divergence.compare(backend, guide, scored):
                report |= dataclasses.asdict(part)
        else:
            report |= dataclasses.asdict(perplexity.measure(llm, scored))
    if json:
        print_json(report)
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    def figure(name: str, style: str) -> str:
        return format(report[name], style) + _interval(report[f"{name}_interval"], style)

    tokens, windows = report["tokens"], report["windows"]
    print(f"perplexity {figure('perplexity', '.3f')} over {tokens:,} tokens in {windows} windows")
    if "kl" in report:
        ratio = figure("perplexity_ratio", ".4f")
        print(f"that is {ratio} times the reference's {report['reference_perplexity']:.3f}")
        print(f"KL divergence {figure('kl', '.4g')} nats a token")
        print(f"top-1 agreement {figure('top1_agreement', '.1%')}")
    print(f"the cache takes {report['kv_bytes_per_token']:,} bytes a token")
    for each in report.get("recall", ()):
        count = f"{each['recalled']} of {each['facts']} facts"
        print(f"recall at {each['length']:,} tokens: {count}{_interval(each['interval'], '.0%')}")


def _interval(interval: tuple[float, float] | None, style: str) -> str:
    return f" (95% interval {interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
