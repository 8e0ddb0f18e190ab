"""`jkv chat`."""

import contextlib
import sys
from importlib import import_module

from jkv.cli.generate import with_terminal_defaults
from jkv.cli.output import print_stream
from jkv.errors import GenerationError, InvalidRequest
from jkv.frontend.llm import LLM
from jkv.options import DEFAULT_MODEL, EngineOptions
from jkv.params import SamplingParams

_HELP = "/clear forgets the conversation, /exit or Ctrl-D leaves, and Ctrl-C stops an answer."
_ANSWER_ROOM = 256  # tokens


def run(
    *, model: str = DEFAULT_MODEL, system: str | None = None, params: SamplingParams, options: EngineOptions
) -> None:
    """Talk with a model in the terminal, one line a turn.

    Unless a flag says how to sample, it uses temperature 0.6 and top-p 0.9.

    Parameters
    ----------
    model
        A hub id or a folder.
    system
        A system message to start the conversation with.
    """
    if params.logprobs is not None or params.prompt_logprobs is not None:
        raise InvalidRequest("jkv chat prints only text; use jkv generate for logprobs")
    params = with_terminal_defaults(params)
    opening = [] if system is None else [{"role": "system", "content": system}]
    with LLM(model, **options.model_dump(exclude_unset=True)) as llm:
        if not llm.info()["has_chat_template"]:
            raise InvalidRequest(f"{model} has no chat template; use jkv generate, or an instruct model")
        if interactive := sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import_module("readline")  # gives input() editing and history
            print(_HELP, file=sys.stderr)
        turns: list[dict[str, str]] = []
        while (line := _ask("> " if interactive else "")) != "/exit":
            if line == "/clear":
                turns = []
            elif line:
                try:
                    turns = _answer(llm, opening, [*turns, {"role": "user", "content": line}], params)
                except (InvalidRequest, GenerationError, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    print(f"({str(error) or 'stopped'}; this turn is forgotten)", file=sys.stderr)


def _ask(prompt: str) -> str:
    try:
        return input(prompt).lstrip("\ufeff").strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError:
        raise InvalidRequest(f"the input is not valid {sys.stdin.encoding} text") from None


def _answer(
    llm: LLM, opening: list[dict[str, str]], turns: list[dict[str, str]], params: SamplingParams
) -> list[dict[str, str]]:
    """Prints the reply and returns the conversation with it, less any old turns that no longer fit."""
    context = llm.info()["max_model_len"]
    budget = context - min(params.max_tokens or _ANSWER_ROOM, context // 2)
    kept = turns
    while len(kept) > 1 and len(llm.tokenize(opening + kept)) > budget:
        kept = kept[2:]
    if len(kept) < len(turns):
        print("(the context is full, so the oldest turns are left out)", file=sys.stderr)
    with contextlib.closing(llm.stream(opening + kept, params)) as chunks:
        result = print_stream(chunks)
    return [*kept, {"role": "assistant", "content": result.outputs[0].text}]
