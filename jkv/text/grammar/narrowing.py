"""Rewrites the keywords of a JSON schema that llguidance lacks into ones that it has.

The new schema may allow fewer values, but never others. A keyword that cannot be rewritten stays, and
llguidance then refuses the schema by that keyword's name.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from jkv.text.grammar.logic import Logic, TooMuchWork, named
from jkv.text.grammar.schemas import ANNOTATIONS, Json, alternatives, keywords, resolved, target

_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_POINTER = "(/([^/~]|~[01])*)*"
_PATH_CHARACTER = "([\\w.~!$&'()*+,;=@/-]|%[0-9A-Fa-f]{2})"
_RELATIVE_URI = f"^({_PATH_CHARACTER}*)(\\?{_PATH_CHARACTER}*)?(#{_PATH_CHARACTER}*)?$"
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE_URI}]}

# A character, an escape or a class, and how often it comes. Every dialect of regexes has these.
_REPEATED = (
    r"([^\\^$*+?()\[\]{}|]|\\[dDwWsS\\^$.*+?()\[\]{}|/]|\[\^?(a-z|A-Z|0-9|[\w .,])+\])([*+?]|\{[0-9]\})?"
)
_SIMPLE_REGEX = rf"^\^?({_REPEATED}|\||\(({_REPEATED}|\|)*\)[*+?]?)*\$?$"

# llguidance enforces all but uri-template, which it refuses. Dropping that would allow invalid values.
_KEPT_FORMATS = {
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
    "uri-template",
}
# The other formats of the standard, and pydantic's. Any further one is only a remark, as the standard says.
_FORMATS: dict[str, Json] = {
    "iri": {"format": "uri"},
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
    "regex": {"pattern": _SIMPLE_REGEX},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)},
}
_MONTH_AND_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_KEY_FORMATS = {"uuid": _UUID % "[1-8]", "date": f"^[1-9][0-9]{{3}}-({_MONTH_AND_DAY})$"}
# The look-aheads that start zod's pattern for an email and pydantic's for a Decimal, as plain patterns.
_LOOK_AHEADS = {r"(?!\.)": r"^([^.]|$)", r"(?!.*\.\.)": r"^\.?([^.]+\.)*[^.]*$", r"(?!^[-+.]*$)": "[^-+.]"}
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")

_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAMED_SCHEMAS = {"properties", "patternProperties"}
_DROPPED = ANNOTATIONS | {"$defs", "definitions", "$id", "id", "$anchor", "discriminator"}
_MOST_UNIQUE_VALUES = 5
_LARGEST = 10**18  # stands for a bound beyond 64 bits, such as zod's for a float, which llguidance refuses
# Stands for a oneOf that has no rewrite. Given narrowed branches, llguidance might wrongly find them apart.
_OVERLAPPING: Json = {"oneOf": [True, True]}


class _ForeignReference(Exception):
    """A `$ref` that is not a path from the root, and so might not survive a rewrite."""


class _Rewritten(str):
    """A reference to one of the new definitions."""


def narrowed(schema: Json) -> Json:
    try:
        return _Narrowing(schema).run()
    except (_ForeignReference, TooMuchWork, RecursionError):
        return schema


class _Narrowing:
    """Each rule takes a schema, and returns what can stand for one of its keywords, or None."""

    def __init__(self, root: Json) -> None:
        self._root, self._logic = root, Logic(root)
        self._names: dict[str, str] = {}  # of the new definitions, by what they stand for
        self._undefined: list[tuple[str, Any]] = []
        self._changed = False
        self._rules = {
            "oneOf": self._one_of,
            "not": self._not,
            "if": self._if,
            "dependencies": self._dependencies,
            "dependentRequired": self._dependencies,
            "dependentSchemas": self._dependencies,
            "propertyNames": self._property_names,
            "uniqueItems": self._unique_items,
            "format": self._format,
            "pattern": self._pattern,
            **dict.fromkeys(("minimum", "exclusiveMinimum"), self._lower_bound),
            **dict.fromkeys(("maximum", "exclusiveMaximum"), self._upper_bound),
        }

    def run(self) -> Json:
        schema, definitions = self._rewrite(self._root), {}
        while self._undefined:
            name, definition = self._undefined.pop()
            definitions[name] = self._rewrite(definition)
        dialect = {"$schema": self._root["$schema"]} if "$schema" in self._root else {}
        return schema | dialect | {"$defs": definitions} if self._changed else self._root

    def _rewrite(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._rewrite(each) for each in node]
        if not isinstance(node, dict):
            return node
        self._logic.step()
        own: Json = {}
        added = []
        for key, value in node.items():
            if key in self._rules and (replacement := self._rules[key](node, value)) is not None:
                self._changed = True
                if replacement is _OVERLAPPING:
                    own |= replacement
                elif key == "oneOf" and "anyOf" not in node:  # Its place decides the order of properties.
                    own |= self._rewrite(replacement)
                elif replacement:
                    added.append(self._rewrite(replacement))
            elif key == "$ref":
                own |= self._reference(value)
            elif key == "anyOf" and isinstance(value, list):
                own[key] = self._followable(self._rewrite(value)) or [False]
            elif key in _SCHEMAS:
                own[key] = self._rewrite(value)
            elif key in _NAMED_SCHEMAS and isinstance(value, dict):
                own[key] = {name: self._rewrite(each) for name, each in value.items()}
            elif key not in _DROPPED and key not in ("then", "else", "$schema"):
                own[key] = value
        return {"allOf": [own, *added]} if added else own

    def _reference(self, reference: Any, *also: Any) -> Json:
        """Every target becomes a new definition, since its old place may be rewritten."""
        if isinstance(reference, _Rewritten):
            return {"$ref": reference}
        if (definition := target(reference, self._root)) is None:
            raise _ForeignReference
        # llguidance refuses such a definition, even in an optional place.
        if self._allows_nothing(definition):
            self._changed = True
            return {"anyOf": [False]}
        if (key := json.dumps([reference, also])) not in self._names:
            last = re.sub(r"\W", "", reference.rpartition("/")[2], flags=re.ASCII)
            self._names[key] = name = f"{last}-{len(self._names)}"
            self._undefined.append((name, {"allOf": [definition, *also]} if also else definition))
        return {"$ref": _Rewritten(f"#/$defs/{self._names[key]}")}

    def _allows_nothing(self, schema: Any) -> bool:
        is_not = isinstance(schema, dict) and keywords(schema) == {"not"}
        return schema is False or (is_not and not list(self._logic.opposites(schema["not"])))

    def _followable(self, branches: list[Any]) -> list[Any]:
        """Leaves out branches with a look-around, if any other remains."""
        kept = [
            b for b in branches if not (isinstance(b, dict) and _LOOK_AROUND.search(str(b.get("pattern"))))
        ]
        self._changed |= 0 < len(kept) < len(branches)
        return kept or branches

    def _one_of(self, node: Json, branches: Any) -> Json | None:
        if not isinstance(branches, list):
            return None
        context = {key: value for key, value in node.items() if key not in ("oneOf", "$ref")}
        exclusive, tagged = [], list[Json]()
        match node:
            # pydantic needs the tag, even one with a default.
            case {"discriminator": {"propertyName": str(tag)}}:
                tagged.append({"required": [tag]})
        for index, branch in enumerate(branches):
            limits = list(tagged)
            for other in branches[:index] + branches[index + 1 :]:
                if not self._logic.apart([context, branch, *limits], [context, other]):
                    if (limit := self._excluding([context, branch, *limits], [context, other])) is None:
                        return _OVERLAPPING
                    limits.append(limit)
            if limits and isinstance(branch, dict) and keywords(branch) == {"$ref"}:
                # llguidance cannot add to a reference that leads back to itself.
                exclusive.append(self._reference(branch["$ref"], *limits))
            else:
                exclusive.append({"allOf": [branch, *limits]} if limits else branch)
        return {"anyOf": exclusive}

    def _excluding(self, own: list[Any], other: list[Any]) -> Json | None:
        """A limit under which no value of `own` fits the last schema of `other`."""
        logic = self._logic
        mine, theirs = logic.flat(own), logic.flat(other)
        keys = list(dict.fromkeys(key for node in mine for key in named(node)))
        for key in keys:  # A tag that tells the two apart, but may be left out, becomes required.
            tag, rival = logic.member(mine, key), logic.member(theirs, key)
            if logic.values(logic.flat(tag)) and logic.values(logic.flat(rival)) and logic.apart(tag, rival):
                return {"type": "object", "required": [key]}
        opposites = list(logic.opposites(other[-1]))
        telling = [key for key in keys if logic.apart(logic.member(mine, key), logic.member(theirs, key))]
        options = [{"type": "object", "required": [key]} for key in telling]
        options += [each for each in opposites if each is not None and not _requires_any(each, telling)]
        options = [each for each in options if not logic.apart(own, [each])]
        return {"anyOf": options} if options or None not in opposites else None

    def _not(self, node: Json, schema: Any) -> Json | None:
        opposites = list(self._logic.opposites(schema))
        possible = [each for each in opposites if each is None or not self._logic.apart([node], [each])]
        return None if None in possible else {"anyOf": possible}

    def _if(self, node: Json, condition: Any) -> Json | None:
        if (unmet := self._not({}, condition)) is None:
            return None
        cases = [condition, node.get("then", True)], [unmet, node.get("else", True)]
        return {"anyOf": [{"allOf": case} for case in cases]}

    def _dependencies(self, node: Json, needs: Any) -> Json | None:
        if not isinstance(needs, dict):
            return None
        cases = []
        for key, need in needs.items():
            need = {"required": need} if isinstance(need, list) else need
            present = {"allOf": [{"type": "object", "required": [key]}, need]}
            cases.append({"anyOf": [present, {"properties": {key: False}}]})
        return {"allOf": cases} if cases else {}

    def _property_names(self, node: Json, schema: Any) -> Json | None:
        names: list[str] = []
        patterns: list[str] = []
        for option in alternatives(schema, self._root):
            if option.get("type", "string") != "string":
                return None
            match {key: option[key] for key in keywords(option) - {"type"}}:
                case {"enum": list(values), **rest} if not rest:
                    names += [value for value in values if isinstance(value, str)]
                case {"const": str(name), **rest} if not rest:
                    names.append(name)
                case {"pattern": str(pattern), **rest} if rest.keys() <= {"format"}:
                    patterns.append(pattern)  # zod spells out each format as a pattern.
                case {"format": str(name), **rest} if not rest and name in _KEY_FORMATS:
                    patterns.append(_KEY_FORMATS[name])
                case {**rest} if not rest:
                    return {}
                case {"format": name, **rest} if not rest and self._format(option, name) == {}:
                    return {}
                case {**rest} if rest.keys() <= {"minLength", "maxLength"}:
                    patterns.append(f"^(?s:.{{{rest.get('minLength', 0)},{rest.get('maxLength', '')}}})$")
                case _:
                    return None
        keyed = {"patternProperties": {"|".join(f"({each})" for each in patterns): True}} if patterns else {}
        return {"properties": dict.fromkeys(names, True), **keyed, "additionalProperties": False}

    def _unique_items(self, node: Json, is_on: Any) -> Json | None:
        if not is_on or node.get("maxItems") in (0, 1):
            return {}
        values = self._logic.values([resolved(node.get("items", True), self._root)])
        if values is None or len(values) > _MOST_UNIQUE_VALUES or "prefixItems" in node:
            return None
        values = [value for index, value in enumerate(values) if value not in values[:index]]
        return {"enum": list(_arrangements(values))}

    def _lower_bound(self, node: Json, bound: Any) -> Json | None:
        return {"minimum": -_LARGEST} if isinstance(bound, int | float) and bound < -(2**63) else None

    def _upper_bound(self, node: Json, bound: Any) -> Json | None:
        return {"maximum": _LARGEST} if isinstance(bound, int | float) and bound > 2**63 else None

    def _format(self, node: Json, name: Any) -> Json | None:
        return _FORMATS.get(name, {}) if isinstance(name, str) and name not in _KEPT_FORMATS else None

    def _pattern(self, node: Json, pattern: Any) -> Json | None:
        if not isinstance(pattern, str) or not pattern.startswith("^(?!"):
            return None
        rest, patterns = pattern[1:], []
        while found := next((each for each in _LOOK_AHEADS if rest.startswith(each)), None):
            rest = rest.removeprefix(found)
            patterns.append(_LOOK_AHEADS[found])
        if _LOOK_AROUND.search(rest):
            return None
        return {"allOf": [{"pattern": each} for each in (f"^{rest}", *patterns)]}


def _requires_any(schema: Json, keys: list[str]) -> bool:
    return any(key in keys for key in schema.get("required", ()))


def _arrangements(values: list[Any]) -> Iterator[list[Any]]:
    for count in range(len(values) + 1):
        yield from map(list, itertools.permutations(values, count))
