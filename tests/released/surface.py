"""Lists the public surface as one fact a line, by looking at jkv from outside."""

import dataclasses
import inspect
import json
import os
import re
from unittest import mock

import pydantic
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

import jkv
import jkv.uptrain
from jkv.v1 import inference_pb2 as pb
from tests.released.command import run_jkv
from tests.servers import fetch, serve

NEEDS = " needs "
SMALL = ["--max-num-batched-tokens", "1", "--max-num-seqs", "1"]
_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__"}
_GREEDY = {"max_tokens": 2, "temperature": 0}
_CHAT = _GREEDY | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
_COMPLETION = _GREEDY | {"prompt": "Hi", "logprobs": 1}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
# HTTP cannot list its routes, so each is tried.
_CALLS = [
    *((path, None) for path in ("/health", "/health/live", "/metrics", "/v1/models", "/v1/models/tiny")),
    *(("/v1/completions", body) for body in (_COMPLETION, _COMPLETION | _STREAMED, {"prompt": ""})),
    *(("/v1/chat/completions", body) for body in (_CHAT, _CHAT | _STREAMED, {"messages": []})),
]


def breaks(released, today):
    """The facts that no longer hold, and the demands that a released name has begun to make."""
    lost = {fact for fact in released - today if NEEDS not in fact}
    demanded = {fact for fact in today - released if NEEDS in fact and fact.split(NEEDS)[0] in released}
    return sorted([*(f"lost: {fact}" for fact in lost), *(f"new demand: {fact}" for fact in demanded)])


def python_names():
    for module in (jkv, jkv.uptrain):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def describe(name, value):
    yield name
    if not inspect.isclass(value):
        yield from _parameters(name, inspect.signature(value).parameters.values())
        if inspect.iscoroutinefunction(value):
            yield f"{name} is awaited"
    elif issubclass(value, Exception):
        public = [base for base in value.__mro__[1:-2] if base.__module__ == "builtins" or base is jkv.Error]
        yield from (f"{name} is a kind of {base.__name__}" for base in public)
        yield f"{name}.retryable is {value.retryable}"
    elif issubclass(value, pydantic.BaseModel):
        yield from _settings(name, value)
        yield from _members(name, value, set(dir(pydantic.BaseModel)))
    else:
        yield from _parameters(name, inspect.signature(value).parameters.values())
        fields = (
            [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        )
        yield from (f"{name}.{field}" for field in fields)
        yield from _members(name, value, set(fields))


def _members(name, cls, skipped):
    for member in set(dir(cls)) - skipped:
        if member in _PROTOCOLS:
            yield f"{name}.{member}"
        elif not member.startswith("_"):
            # Binding a method to a stand-in takes `self` out of its signature.
            value = getattr(cls, member)
            method = inspect.isfunction(value)
            yield from describe(f"{name}.{member}", value.__get__(cls)) if method else [f"{name}.{member}"]


def _parameters(name, parameters):
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes further {'keywords' if each.kind == each.VAR_KEYWORD else 'arguments'}"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} at position {position}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{name} takes {each.name} by keyword"
        if each.default is each.empty:
            yield f"{name}{NEEDS}{each.name}"
        else:
            yield f"{name} has the default {each.name}={each.default!r}"


def _settings(name, cls):
    schemas = cls.model_json_schema()["properties"]
    for key, field in cls.model_fields.items():
        yield f"{name}.{key}"
        if field.is_required():
            yield f"{name}{NEEDS}{key}"
        else:
            yield f"{name} has the default {key}={field.get_default(call_default_factory=True)!r}"
        for schema in schemas[key].get("anyOf", [schemas[key]]):
            yield from (f"{name}.{key} may be {choice!r}" for choice in schema.get("enum", ()))


def commands(*words):
    """Reads `--help`, on a terminal wide enough to hold each entry on one line."""
    with mock.patch.dict(os.environ, COLUMNS="1000"):
        status, text = run_jkv(*words, "--help")
    assert status == 0
    yield (name := " ".join(["jkv", *words]))
    for title, panel in re.findall(r"╭─ (\w+) (.*?)╰", text, re.DOTALL):
        entries = re.findall(r"^│ (?:\*  | {3})?(\S.*)│$", panel, re.MULTILINE)
        for position, entry in enumerate(entries):
            first = entry.split()[0]
            if first.startswith("--"):
                yield from _flag(name, first, entry)
            elif title == "Commands":
                yield from commands(*words, first)
            elif title == "Arguments":
                yield f"{name} takes {first} at position {position}"
            if "[required]" in entry:
                yield f"{name}{NEEDS}{first}"


def _flag(command, flag, entry):
    names, kind = re.match(r"((?:--[\w-]+ +)+)([A-Z]{3,}(?:\.\.\.)?)?", entry).groups()
    for each in names.split():
        yield f"{command} {each}" + (" VALUE" if kind else "")
    if kind and kind.endswith("..."):
        yield f"{command} {flag} may be repeated"
    for default in re.findall(r"\[default: (.*?)\]", entry):
        yield f"{command} {flag} has the default {default}"
    for choices in re.findall(r"\[choices: (.*?)\]", entry):
        yield from (f"{command} {flag} may be {choice}" for choice in choices.split(", "))


def keys(name, value):
    """The path to every key of a JSON value. Keys that are data, such as token ids, become a star."""
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{name}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{name}.{key if key.isidentifier() and len(key) > 1 else '*'}"
            yield path
            yield from keys(path, item)


def reports(model, text):
    with jkv.LLM(model, max_num_batched_tokens=1, max_num_seqs=1) as llm:
        yield from keys("LLM.stats()", llm.stats())
        yield from keys("LLM.info()", llm.info())
    for arguments in (
        ["plan", "llama-3-8b", "--device", "v6e"],
        ["generate", "Hi", "--model", model, "--max-tokens", "1", "--logprobs", "1", *SMALL],
        ["eval", model, "--text", text, "--context", "4", "--windows", "1", *SMALL],
    ):
        status, out = run_jkv(*arguments, "--json")
        assert status == 0
        yield from keys(f"jkv {arguments[0]} --json: ", json.loads(out))


def server(model):
    with serve("--http-port", 0, "--served-model-name", "tiny", *SMALL, model=model) as running:
        for path, body in _CALLS:
            status, text = fetch(running.url + path, body)
            yield (call := f"{'POST' if body else 'GET'} {path} answers {status}")
            streamed = " in a stream" * text.startswith("data: ")
            for reply in re.findall(r"^(?:data: )?(\{.*)$", text, re.MULTILINE):
                yield from keys(f"{call}{streamed}: ", json.loads(reply))
        yield from _metrics(fetch(f"{running.url}/metrics")[1])
        yield from (f"GetStats has {name}" for name in running.stats())
        for service in ProtoReflectionDescriptorDatabase(running.channel).get_services():
            yield f"gRPC serves {service}"
    for service in pb.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            reply = "stream " * method.server_streaming + method.output_type.name
            yield f"gRPC {method.full_name}({method.input_type.name}) returns {reply}"


def _metrics(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("jkv_"):
                labels = [key if key == "le" else f"{key}={value}" for key, value in sample.labels.items()]
                yield f"metric {sample.name}{{{','.join(sorted(labels))}}} is a {family.type}"
