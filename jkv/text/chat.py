"""Chat messages to token ids, through the checkpoint's template in a sandbox."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jkv.errors import InvalidRequest, ModelError
from jkv.models.checkpoints.storage import read_json
from jkv.text import files
from jkv.text.tokenizer import Tokenizer, check_text

MAX_MESSAGES = 4096
MAX_MESSAGE_DEPTH = 16

Message = Mapping[str, Any]

# A message that spells out a special token could forge a turn. This marker is put after the token's first
# character, and the rendered text is split there and encoded in pieces, so the token stays plain text. The
# marker is a lone surrogate, which no valid input holds.
_SPLIT_MARK = "\ud800"


class ChatTemplate:
    """Gives the ids of transformers' `apply_chat_template`, unless a message spells a special token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._source = _find_source(tokenizer)
        self._named_tokens = files.named_tokens(tokenizer.settings)
        self.exists = self._source is not None

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        check_size: Callable[[str], None] = lambda text: None,
    ) -> list[str]:
        """Renders the conversation as text, in pieces that `encode` tokenizes separately.

        `check_size` gets the text of all the messages first, so it can refuse a huge chat before rendering.
        """
        if not self.exists:
            raise InvalidRequest("this model has no chat template; send plain text or token ids instead")
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise InvalidRequest(f"a chat needs 1 to {MAX_MESSAGES} messages, not {len(messages)}")
        texts: list[str] = []
        plain = [
            _json_copy(_checked(m, f"messages[{i}]"), f"messages[{i}]", texts) for i, m in enumerate(messages)
        ]
        check_size(whole := "".join(texts))
        if self._special_starts.search(whole):
            plain = self._mark_special_tokens(plain)
        template = self._template
        try:
            text = template.render(
                messages=plain,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
                **self._named_tokens,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            reason = str(error).replace(_SPLIT_MARK, "")[:300]
            raise InvalidRequest(f"the model's chat template refused the messages: {reason}") from None
        return text.split(_SPLIT_MARK)

    def encode(self, pieces: list[str]) -> list[int]:
        # The template writes BOS itself where the model wants one.
        ids = self._tokenizer.encode(pieces[0], add_special_tokens=False)
        for piece in pieces[1:]:
            ids += self._tokenizer.encode_continuation(piece)
        return ids

    def _mark_special_tokens(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                self._mark_special_tokens(key): self._mark_special_tokens(item) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._mark_special_tokens(item) for item in value]
        return self._special_starts.sub(rf"\g<0>{_SPLIT_MARK}", value) if isinstance(value, str) else value

    @cached_property
    def _special_starts(self) -> re.Pattern[str]:
        """Matches the first character of each special token."""
        tails: dict[str, list[str]] = {}
        for token in self._tokenizer.special_tokens:
            tails.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
        return re.compile("|".join(f"{head}(?={'|'.join(rest)})" for head, rest in tails.items()) or "(?!)")

    @cached_property
    def _template(self) -> Any:
        import jinja2.sandbox

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **kw: json.dumps(value, **{"ensure_ascii": False} | kw)
        environment.globals |= {
            "raise_exception": _raise,
            "strftime_now": lambda f: datetime.now().strftime(f),
        }
        # {% generation %} only marks spans for training, so it becomes a block that changes nothing.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", self._source or "")
        try:
            return environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"line {error.lineno} of the model's chat template is wrong: {error}") from None


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _find_source(tokenizer: Tokenizer) -> str | None:
    if (path := tokenizer.folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig", errors="replace")
    source = tokenizer.settings.get("chat_template")
    source = source or read_json(tokenizer.folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(source, list):
        return next((each["template"] for each in source if each["name"] == "default"), None)
    return source


def join_text_parts(parts: Sequence[Any], where: str) -> str:
    """Joins content that is given as a list of parts, such as `[{"type": "text", "text": "Hi"}]`."""
    texts = [p.get("text") if isinstance(p, Mapping) and p.get("type") == "text" else None for p in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(f"{where} has a content part that is not text; only text is supported")
    return "\n".join(map(str, texts))


def _checked(message: Any, where: str) -> Message:
    """The message, with a list of text parts joined into one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InvalidRequest(f'{where} must be like {{"role": "user", "content": "Hello"}}')
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = join_text_parts(content, where)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise InvalidRequest(f"{where} needs text as its content")
    return {**message, "content": content}


def _json_copy(value: Any, where: str, texts: list[str], depth: int = 0) -> Any:
    """A copy made of JSON types only. Its strings are added to `texts`."""
    if depth > MAX_MESSAGE_DEPTH:
        raise InvalidRequest(f"{where} is nested deeper than {MAX_MESSAGE_DEPTH} levels")
    if isinstance(value, str):
        check_text(value, where)
        texts.append(value)
    elif isinstance(value, Mapping):
        return {
            _json_copy(str(k), where, texts): _json_copy(v, where, texts, depth + 1) for k, v in value.items()
        }
    elif isinstance(value, list | tuple):
        return [_json_copy(item, where, texts, depth + 1) for item in value]
    elif not (value is None or isinstance(value, int | float)):
        raise InvalidRequest(f"{where} holds a {type(value).__name__}; only JSON values are allowed")
    return value
