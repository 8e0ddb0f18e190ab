"""`jkv bench`."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Any

from jkv.bench import serving_limit
from jkv.bench.serving import Report, Run, Workload, load_prompts
from jkv.bench.serving_targets import HttpTarget, JkvTarget
from jkv.bench.table import table
from jkv.cli.output import print_json
from jkv.client.async_client import AsyncClient
from jkv.client.options import TlsOptions
from jkv.client.security import authorization, tls_context
from jkv.errors import InvalidConfig
from jkv.frontend.async_llm import AsyncLLM
from jkv.frontend.backend import ThreadBackend, load_core
from jkv.options import DEFAULT_MODEL, EngineOptions

log = logging.getLogger(__name__)

_LATENCIES = {
    "first_token_seconds": "first token",
    "between_tokens_seconds": "between tokens",
    "request_seconds": "whole request",
}


def run(
    *,
    model: str | None = None,
    server: list[str] | None = None,
    url: str | None = None,
    limits: Path | None = None,
    json: bool = False,
    workload: Workload,
    tls: TlsOptions,
    options: EngineOptions,
) -> int:
    """Measure throughput and latency. The exit status is 1 if a request failed.

    After Ctrl-C it reports the requests that had ended.

    Parameters
    ----------
    model
        A hub id or a folder to run in this process. With --url, the name to ask for. With --server, where
        --limits finds the model's shape, if not under the name that the server gives.
    server
        HOST:PORT of a jkv server to measure instead. Repeat it for replicas. JKV_API_KEY holds the key.
    url
        An OpenAI-compatible server to measure instead, such as http://127.0.0.1:8000. It is sent
        JKV_API_KEY, if that is set.
    limits
        The output of `jkv bench kernels --json` on the engine's machine, for the share of its limits.
        Unset: they are measured, if the engine is in this process.
    json
        Print the report as JSON.
    """
    if url and (server or limits):
        raise InvalidConfig(f"--url cannot be combined with --{'server' if server else 'limits'}")
    if server and model and not limits:
        raise InvalidConfig("with --server, --model serves only --limits")
    if unused := (options if server or url else tls).model_fields_set:
        verb = "cannot be combined with" if server or url else "needs"
        raise InvalidConfig(f"--{min(unused).replace('_', '-')} {verb} --server or --url")
    if server or url:  # A client needs no accelerator, and the server may be using this machine's.
        os.environ["JAX_PLATFORMS"] = "cpu"
    prompts, measured = load_prompts(workload), serving_limit.read_limits(limits) if limits else None

    async def measure(engine: AsyncLLM | AsyncClient) -> tuple[Run, Report]:
        async with engine:
            info, timed = await engine.info(), Run(JkvTarget(engine), workload)
            info |= {"model": model or info["model"]}
            # Before the run, so that a missing config does not cost its results.
            config = serving_limit.model_config(info["model"]) if measured else None
            report = await timed.measure(prompts)
        limit = None
        if config and measured and report["steps"] is not None:
            try:
                limit = serving_limit.share_of_limit(
                    config, info, report, timed.timings, measured, len(set(server or [""]))
                )
            except Exception as error:  # The run's results are still worth printing.
                log.warning("The share of the limits is left out: %s: %s", type(error).__name__, error)
        return timed, {"model": info["model"], "device": info["device"]} | report | {"limit": limit}

    if url:
        timed = Run(HttpTarget(url, model, authorization(), tls_context(tls)), workload)
        report = asyncio.run(timed.measure(prompts)) | {"limit": None}
    elif server:
        # The client must not retry or queue requests, since that time would count as the server's latency.
        client = AsyncClient(server, retry_seconds=0, max_in_flight=len(prompts), **tls.model_dump())
        timed, report = asyncio.run(measure(client))
    else:
        measured = measured or serving_limit.measure_limits()  # before the pool takes the memory
        core = load_core(model or DEFAULT_MODEL, options)
        core.warm_up()
        timed, report = asyncio.run(measure(AsyncLLM(ThreadBackend(core))))
    print_json(report) if json else print(_describe(report))
    return 130 if timed.interrupted else 1 if report["failed"] else 0


def _describe(report: dict[str, Any]) -> str:
    rows = [
        [label, *(f"{seconds * 1e3:,.1f}" for seconds in report[name].values())]
        for name, label in _LATENCIES.items()
        if report[name]
    ]
    lines = [
        "{requests:,} answered in {seconds:,.2f} s, {failed:,} failed: {prompt_tokens:,} prompt tokens "
        "({cached_tokens:,} cached), {output_tokens:,} output tokens".format(**report),
        "A second: {output_tokens_per_second:,.1f} output tokens, {total_tokens_per_second:,.1f} in all, "
        "{requests_per_second:,.2f} requests\n".format(**report),
        *table([["ms", "median", "p99"], *rows], left=1),
    ]
    if limit := report["limit"]:
        lines.append(
            f"\nShare of the measured limits: {limit['bandwidth_share']:.0%} of "
            f"{limit['bytes_per_second'] / 1e9:,.0f} GB/s, {limit['arithmetic_share']:.0%} of "
            f"{limit['operations_per_second'] / 1e9:,.0f} GFLOP/s"
        )
    return "\n".join(lines)
