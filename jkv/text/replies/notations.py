"""The ways in which models write a call's arguments. Each can be written, read, and made a grammar."""

import dataclasses
import json
import re
from typing import Any, NoReturn, Protocol

from jkv.errors import InvalidRequest
from jkv.text.conversation import Json
from jkv.text.grammar.schemas import alternatives, beside_root, has_type, keywords, resolved, type_of
from jkv.text.replies.lark import ANYTHING, Lark, any_of, quoted

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # which Qwen's templates write
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}
_MOST_NESTING = 8  # of the parts of a Gemma value that get rules of their own


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)


def read_object(text: str, at: int) -> tuple[Json, int]:
    """The JSON object that starts at a place in the text, and where it ends."""
    if not text.startswith("{", at):
        raise ValueError("not an object")
    return _DECODER.raw_decode(text, at)


def words(literal: str) -> list[str]:
    """A regex for each marker, word and sign of a literal."""
    return [re.escape(word) for word in re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]|\w+|\S", literal)]


def loosely(literal: str) -> str:
    """A regex for a literal, with any whitespace between its words."""
    return r"\s*".join(words(literal))


class Notation(Protocol):
    @property
    def markers(self) -> str:
        """Text that holds all the markers that the notation uses."""

    def write(self, arguments: Json) -> str: ...

    def read(self, text: str, at: int, following: str, schema: Json, enforced: bool) -> tuple[Json, int]:
        """The arguments that start at a place, and where they end. Raises `ValueError` if they are malformed.

        `following` is a regex for the rest of the call. `enforced` says that `expression` shaped them.
        """

    def expression(self, lark: Lark, schema: Json | None) -> str:
        """Matches arguments that fit the schema, or with None any arguments."""


class JsonNotation:
    markers = ""

    def write(self, arguments: Json) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def read(self, text: str, at: int, following: str, schema: Json, enforced: bool) -> tuple[Json, int]:
        return read_object(text, at)

    def expression(self, lark: Lark, schema: Json | None) -> str:
        return lark.json(schema or {"type": "object"})


@dataclasses.dataclass(frozen=True)
class TagNotation:
    """Each argument is `opening`, its name, `middle`, its value and `closing`.

    A value is bare text or JSON, and only the schema can tell which.
    """

    opening: str
    middle: str
    closing: str

    @property
    def markers(self) -> str:
        return self.opening + self.middle + self.closing

    def write(self, arguments: Json) -> str:
        texts = {
            k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in arguments.items()
        }
        return "".join(f"{self.opening}{key}{self.middle}{text}{self.closing}" for key, text in texts.items())

    def read(self, text: str, at: int, following: str, schema: Json, enforced: bool) -> tuple[Json, int]:
        before, after = "\n?" * self.middle.endswith("\n"), "\n?" * self.closing.startswith("\n")
        # A value may hold the closing tag, so only one that the call goes on from counts.
        argument = re.compile(
            rf"\s*{loosely(self.opening)}([^<>\n]+){loosely(self.middle)}{before}(.*?)"
            rf"{after}{loosely(self.closing)}(?=\s*(?:{loosely(self.opening)}|{following}))",
            re.DOTALL,
        )
        arguments, properties = {}, resolved(schema, schema).get("properties")
        while match := argument.match(text, at):
            key, at = match[1].strip(), match.end()
            own = properties.get(key, {}) if isinstance(properties, dict) else {}
            is_json = enforced and _bare_texts(own, schema) is None
            arguments[key] = _DECODER.decode(match[2]) if is_json else _typed(match[2], own, schema)
        return arguments, at

    def expression(self, lark: Lark, schema: Json | None) -> str:
        def bare(text: str) -> str:
            return lark.joined(lark.without(self.closing.strip(), text=text), self.closing)

        if schema is None:
            key = lark.joined(lark.terminal(r"/[\w.-]+/"), self.middle)
            return f"({lark.literal(self.opening)} {key} {bare(ANYTHING)})*"
        if (properties := _properties(schema, schema)) is None:
            raise InvalidRequest(
                f"{lark.subject} cannot be enforced: this model writes each argument apart, so the schema "
                "must be an object with only properties and required"
            )
        members = []
        lark.spend(len(properties))
        for key, own, required in properties:
            if texts := _bare_texts(own, schema):
                value = bare(lark.terminal(texts))
            else:
                value = f"{lark.json(beside_root(own, schema))} {lark.literal(self.closing)}"
            members.append((f"{lark.literal(self.opening + key + self.middle)} {value}", required))
        return lark.members(members)


class GemmaNotation:
    """JSON with bare keys, in which a string stands unescaped between two special tokens."""

    markers = '<|"|>'
    _PIECE = re.compile(
        r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?P<key>[^\s{}\[\],:"<][^{}\[\],:"<]*)(?=:)|\w+|[^"<]',
        re.DOTALL,
    )

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return "{" + ",".join(f"{key}:{self.write(item)}" for key, item in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return (
            self.markers + arguments + self.markers if isinstance(arguments, str) else json.dumps(arguments)
        )

    def read(self, text: str, at: int, following: str, schema: Json, enforced: bool) -> tuple[Json, int]:
        pieces: list[str] = []
        depth = 0
        while (depth or not pieces) and (match := self._PIECE.match(text, at)):
            at, depth = match.end(), depth + (match[0] == "{") - (match[0] == "}")
            is_text = match.lastgroup is not None
            pieces.append(json.dumps(match[match.lastindex or 0]) if is_text else match[0])
        return read_object("".join(_PYTHON_WORDS.get(piece, piece) for piece in pieces), 0)[0], at

    def expression(self, lark: Lark, schema: Json | None) -> str:
        if schema is not None:
            return self._value(lark, schema, schema, _MOST_NESTING)
        value = lark.reserve()
        member = rf"/[\w.-]+:/ {value}"
        mapping = lark.rule(f'"{{" ({member} ("," {member})*)? "}}"')
        scalar = lark.json({"type": ["number", "boolean", "null"]})
        array = f'"[" ({value} ("," {value})*)? "]"'
        lark.complete(value, f"{mapping} | {array} | {scalar} | {self._string(lark, ANYTHING)}")
        return mapping

    def _string(self, lark: Lark, text: str) -> str:
        return (
            f"{lark.literal(self.markers)} {lark.joined(lark.without(self.markers, text=text), self.markers)}"
        )

    def _value(self, lark: Lark, schema: Any, root: Json, levels: int) -> str:
        """What has no rule here is enforced as plain JSON, which `read` takes too."""
        options = alternatives(schema, root)
        lark.spend(len(options))
        if len(options) > 1:
            return lark.rule(" | ".join(self._value(lark, option, root, levels) for option in options))
        [schema] = options
        if texts := _string_texts(schema):
            return self._string(lark, lark.terminal(texts))
        properties = _properties(schema, root) if levels and schema.get("type") == "object" else None
        if properties is not None and all(re.fullmatch(r"[\w.-]+", key) for key, _, _ in properties):
            members = [
                (f"{quoted(key + ':')} {self._value(lark, own, root, levels - 1)}", required)
                # In the order that prompts have them.
                for key, own, required in sorted(properties, key=lambda each: each[0].lower())
            ]
            return f'"{{" {lark.members(members, quoted(","))} "}}"'
        is_list = keywords(schema) == {"type", "items"} and schema["type"] == "array"
        if levels and is_list and isinstance(schema["items"], dict):
            item = lark.rule(self._value(lark, schema["items"], root, levels - 1))
            return f'"[" ({item} ("," {item})*)? "]"'
        return lark.json(beside_root(schema, root))


def _properties(schema: Json, root: Json) -> list[tuple[str, Any, bool]] | None:
    """Each property's name and schema, and whether it is required. None if the schema says more than that."""
    schema = resolved(schema, root)
    match {"required": []} | schema:
        case {"properties": dict(properties), "required": list(required)} if keywords(schema) <= _OBJECT_KEYS:
            if all(isinstance(key, str) and key in properties for key in required):
                return [(key, own, key in required) for key, own in properties.items() if own is not False]
    return None


def _string_texts(schema: Json) -> str | None:
    """A terminal for the strings of a schema, if it allows only strings and is simple enough."""
    keys, values = keywords(schema) - {"type"}, schema.get("enum", [schema.get("const")])
    if keys in ({"enum"}, {"const"}) and schema.get("type", "string") == "string":
        is_texts = isinstance(values, list) and all(isinstance(value, str) for value in values)
        return any_of(values) if values and is_texts else None
    has_counts = all(type(schema[key]) is int and 0 <= schema[key] < 2**31 for key in keys)
    if schema.get("type") == "string" and keys <= {"minLength", "maxLength"} and has_counts:
        return f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    return None


def _bare_texts(schema: Any, root: Json) -> str | None:
    """A terminal for a value that is enforced as bare text. Any other value is enforced as JSON."""
    options = alternatives(schema, root)
    strings = [option for option in options if option.get("type") != "null"]
    texts = [text for option in strings if (text := _string_texts(option))]
    if not texts or len(texts) < len(strings):
        return None
    return " | ".join(texts + ['"null"'] * (len(strings) < len(options)))


def _typed(text: str, schema: Any, root: Json) -> Any:
    """A bare value. It is JSON if it reads as JSON, unless the schema wants a string in its place."""
    try:
        value = _DECODER.decode(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    options = alternatives(schema, root)
    is_wanted = any(_may_be(value, option) for option in options)
    is_text = isinstance(value, str) or (not is_wanted and any(_may_be(text, option) for option in options))
    return text if is_text else value


def _may_be(value: Any, schema: Json) -> bool:
    """Whether a schema allows values of this one's type."""
    if isinstance(values := schema.get("enum", [schema["const"]] if "const" in schema else None), list):
        return type_of(value) in map(type_of, values)
    return has_type(value, schema.get("type", type_of(value)))
