"""Small chat templates in the manner of each family of models, with tokenizers that have their markers."""

# ruff: noqa: RUF001

import json
import re
from pathlib import Path
from typing import NamedTuple

from tests.fake_core import SPECIALS, added_token, write_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get",
            "description": "Takes nothing.",
            "parameters": {"type": "object", "properties": {}},
        },
    },
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Its name."},
                    "days": {"type": "integer"},
                    "exact": {"type": "boolean"},
                    "note": {"type": ["string", "null"]},
                    "place": {"type": "object", "properties": {"tags": {"type": "array"}}},
                    "zip": {"type": "string"},
                },
                "required": ["city"],
            },
        },
    },
]
CALLS = [
    (
        "get_weather",
        {
            "city": 'São "Paulo" 🙂\n</tool_call> </parameter> </arg_value> ``` }] \\',
            "days": 3,
            "exact": True,
            "note": None,
            "place": {"tags": ["a, b:", -1.5, False, {"k": []}]},
            "zip": "12345",
        },
    ),
    ("get", {}),
]

_LISTS_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_THINKS = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, item in v | dictsort %}{{ k }}:{{ value(item) }}{{ ',' * (not loop.last) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for item in v %}{{ value(item) }}{{ ',' * (not loop.last) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"


class Family(NamedTuple):
    # The template's text for a call `c` to a function `f`, in a loop. None if it writes none.
    call: str | None
    around: tuple[str, str] = ("", "")
    head: str = _LISTS_TOOLS
    reasoning: str = ""
    content: str = "{{ m.content }}"
    special: str = ""  # the markers that are special tokens, separated by spaces
    added: str = ""  # and those that are other added tokens
    parallel: bool = True

    @property
    def template(self):
        before, after = self.around
        loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + (self.call or "") + "{% endfor %}"
        calls = "{% if m.tool_calls %}" + before + loop + after + "{% endif %}"
        source = (
            f"{self.head}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}{{{{ m.tool_call_id }}}}\n"
            f"{self.reasoning}{self.content}{calls if self.call else ''}<|im_end|>{{% endfor %}}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n"
            + "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}" * (self.reasoning == _THINKS)
            + "{% endif %}"
        )
        return re.sub(r"%\}\n", r"%}{{ '\\n' }}", source)  # Jinja would drop these newlines


def _between(separator):
    return f"{{{{ {separator!r} * (not loop.first) }}}}"


FAMILIES = {
    "Qwen2.5": Family(
        _between("\n") + f'<tool_call>\n{{"name": "{{{{ f.name }}}}", "arguments": {_JSON}}}\n</tool_call>',
        reasoning=_THINKS,
        added="<think> </think> <tool_call> </tool_call>",
    ),
    "Qwen3-Coder": Family(
        _between("\n") + "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
        "<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>",
        reasoning=_THINKS,
        added="<think> </think> <tool_call> </tool_call>",
    ),
    "GLM-4.5": Family(
        _between("\n") + "<tool_call>{{ f.name }}\n{% for k, v in f.arguments | items %}"
        f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{_VALUE}</arg_value>\n{{% endfor %}}</tool_call>",
        reasoning=_THINKS,
    ),
    "GLM-4.7": Family(
        "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}"
        f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}</arg_value>{{% endfor %}}</tool_call>",
        reasoning=_THINKS,
        special="<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "Llama 3": Family(
        "{{ raise_exception('one call a turn') if not loop.first }}"
        f'{{"name": "{{{{ f.name }}}}", "parameters": {_JSON}}}',
        special="<|python_tag|>",
        parallel=False,
    ),
    "Mistral": Family(
        _NINE + _between(", ") + "{{ dict(f, id=c.id) | tojson }}",
        ("[TOOL_CALLS] [", "]"),
        special="[TOOL_CALLS]",
    ),
    "Mistral 3": Family(
        f"[TOOL_CALLS]{{{{ f.name }}}}[ARGS]{_JSON}",
        reasoning="{{ '[THINK]' + m.thinking + '[/THINK]' if m.thinking }}",
        special="[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
    ),
    "Granite 3": Family(None, head=_LISTS_TOOLS + "{# <|tool_call|> #}", special="<|tool_call|>"),
    "Phi-4": Family(
        None,
        head="{{ '<|tool|>' + messages[0].tools + '<|/tool|>' if messages[0].tools }}",
        added="<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
    ),
    "DeepSeek V3": Family(
        _between("\n") + "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
        "{{ f.arguments + '' }}\n```<｜tool▁call▁end｜>",
        ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        head="",
        reasoning=_THINKS,
        added="<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜>",
    ),
    "DeepSeek V3.1": Family(
        f"<｜tool▁call▁begin｜>{{{{ f.name }}}}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>",
        ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        head="",
    ),
    "Kimi K2": Family(
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        special="<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_end|>",
    ),
    "Gemma 4": Family(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        head=_GEMMA_VALUE + _LISTS_TOOLS,
        reasoning="{{ '<|channel>thought\\n' + m.reasoning + '\\n<channel|>' if m.reasoning }}",
        special='<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
    ),
    "gpt-oss": Family(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}{% endif %}",
        reasoning="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "<|start|>assistant{% endif %}",
        content="{{ '<|channel|>final<|message|>' if m.role == 'assistant' and m.content }}{{ m.content }}",
        special="<|channel|> <|message|> <|start|> <|end|> <|constrain|>",
        parallel=False,
    ),
}


def write_with_tokens(folder, template, special=(), added=()):
    """The byte-level tokenizer of `FakeCore`, with more tokens."""
    path = Path(write_tokenizer(folder, chat_template=template)) / "tokenizer.json"
    pipeline = json.loads(path.read_text())
    for text in [*special, *added]:
        if text not in SPECIALS:
            token = added_token(256 + len(pipeline["added_tokens"]), text)
            pipeline["added_tokens"].append(token | {"special": text in special})
    path.write_text(json.dumps(pipeline))
    return folder


def write_family(folder, name):
    family = FAMILIES[name]
    return write_with_tokens(folder, family.template, family.special.split(), family.added.split())


def assistant(calls=(), content="", reasoning=None):
    entries = [
        {
            "id": f"call_{i}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for i, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": entries}
