"""`jkv batch`."""

import asyncio
import datetime
import sys
from pathlib import Path

from jkv.batch.job import Embedded, Job, Remote, Summary
from jkv.batch.journal import Journal
from jkv.cli.output import print_json
from jkv.client.options import ClientOptions
from jkv.errors import InvalidConfig
from jkv.options import DEFAULT_MODEL, EngineOptions
from jkv.params import SamplingParams

_LOG_SECONDS = 30  # between progress lines, when they do not go to a terminal


def run(
    input: Path,
    output: Path,
    /,
    *,
    model: str | None = None,
    server: list[str] | None = None,
    json: bool = False,
    client: ClientOptions,
    params: SamplingParams,
    options: EngineOptions,
) -> int:
    """Answer every line of a JSONL file, resuming if interrupted.

    Sampling flags are defaults that a row's own fields override. The exit status is 0 if every row has its
    answer, 1 if running the command again may answer more, and 3 if the job is over but some rows failed.

    Parameters
    ----------
    input
        Rows like {"id": "a", "prompt": "Hi"}, with "messages" for a chat; or an OpenAI batch file.
    output
        Gets one row for each, as they finish.
    model
        A hub id or a folder, to run in this process. Unset: the default model.
    server
        HOST:PORT of a server to use instead. Repeat it for replicas. JKV_API_KEY holds the key.
    json
        Print the summary as JSON.
    """
    own = options.model_dump(exclude_unset=True)
    unused = [*own, *(["model"] if model else [])] if server else client.model_fields_set - {"max_in_flight"}
    if unused:
        flag = min(unused).replace("_", "-")
        raise InvalidConfig(f"--{flag} {'cannot be combined with' if server else 'needs'} --server")
    remote = Remote(server, **client.model_dump()) if server else None

    async def finish(job: Job, engine: Embedded | Remote) -> Summary:
        async with engine:
            return await job.run(progress.show, client.max_in_flight)

    sampling = params.model_dump(mode="json", exclude_defaults=True)
    with Journal(input, output, sampling, options.max_model_len) as journal:
        engine = remote or Embedded(model or DEFAULT_MODEL, **own)
        job, progress = Job(journal, engine, params), _Progress()
        try:
            summary = asyncio.run(finish(job, engine))
        finally:
            progress.clear()
    if job.stopped_by:
        print("jkv: error: the job stopped early:", job.stopped_by, file=sys.stderr)
    print_json(summary) if json else print(_conclusion(summary, output))
    return 1 if summary.remaining or summary.retryable else 3 if summary.failed else 0


class _Progress:
    """Shows progress: it redraws one line on a terminal, and otherwise prints a line now and then."""

    def __init__(self) -> None:
        self._due = 0.0

    def show(self, summary: Summary) -> None:
        if sys.stderr.isatty():
            print(f"\r{progress_line(summary)}\x1b[K", end="", file=sys.stderr, flush=True)
        elif summary.seconds >= self._due:
            self._due = summary.seconds + _LOG_SECONDS
            print(progress_line(summary), file=sys.stderr, flush=True)

    def clear(self) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def progress_line(summary: Summary) -> str:
    done = summary.rows - summary.remaining
    line = f"{done:,}/{summary.rows:,} rows, {summary.failed:,} failed"
    if done == summary.resumed or not summary.seconds:
        return line
    rate, tokens = (done - summary.resumed) / summary.seconds, summary.completion_tokens / summary.seconds
    left = datetime.timedelta(seconds=round(summary.remaining / rate))
    return f"{line}, {rate:,.1f} rows/s, {tokens:,.0f} tokens/s, {left} left"


def _conclusion(summary: Summary, output: Path) -> str:
    lines = [
        f"{summary.answered:,} of {summary.rows:,} rows are answered in {output}. "
        f"This run made {summary.completion_tokens:,} tokens in {summary.seconds:,.1f} s."
    ]
    if lasting := summary.failed - summary.retryable:
        lines.append(f'{lasting:,} failed; their rows have an "error" that says why.')
    if again := summary.retryable + summary.remaining:
        lines.append(f"{again:,} could not be run; give the same command again to finish them.")
    return "\n".join(lines)
