"""`jkv generate`."""

import dataclasses
import sys

from jkv.cli.output import print_json, print_stream
from jkv.errors import InvalidRequest
from jkv.frontend.arguments import Prompt
from jkv.frontend.llm import LLM
from jkv.options import DEFAULT_MODEL, EngineOptions
from jkv.params import SamplingParams
from jkv.userfiles import MAX_LINE_CHARS, read_text


def run(
    prompt: str | None = None,
    /,
    *,
    model: str = DEFAULT_MODEL,
    system: str | None = None,
    raw: bool = False,
    json: bool = False,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Stream the answer to one prompt.

    Unless a flag says how to sample, it uses temperature 0.6 and top-p 0.9.

    Parameters
    ----------
    prompt
        The prompt. Unset: read from a pipe or a redirected file.
    model
        A hub id or a folder.
    system
        A system message to put before the prompt.
    raw
        Continue the prompt as it is. A model with no chat template always does.
    json
        Print the whole result as JSON. Asking for logprobs does too.
    """
    text = read_text("-", max_chars=MAX_LINE_CHARS) if prompt is None and not sys.stdin.isatty() else prompt
    if not text:
        raise InvalidRequest('the prompt is empty; try jkv generate "Why is the sky blue?"')
    if raw and system is not None:
        raise InvalidRequest("--system needs the chat template, so it cannot be combined with --raw")
    params = with_terminal_defaults(params)
    with LLM(model, **options.model_dump(exclude_unset=True)) as llm:
        request: Prompt = text
        if system is not None:
            request = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        elif not raw and llm.info()["has_chat_template"]:
            request = [{"role": "user", "content": text}]
        if json or params.logprobs is not None or params.prompt_logprobs is not None:
            [result] = llm.generate(request, params)
            print_json(dataclasses.asdict(result) | {"usage": result.usage})
        else:
            print_stream(llm.stream(request, params))


def with_terminal_defaults(params: SamplingParams) -> SamplingParams:
    """Samples more narrowly unless a flag says how, since a small model soon writes nonsense otherwise."""
    if params.model_fields_set & {"temperature", "top_k", "top_p", "min_p", "seed", "beam_width"}:
        return params
    return params.replace(temperature=0.6, top_p=0.9)
