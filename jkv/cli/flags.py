"""Turns groups of settings into flags, and merges them over a TOML file."""

import difflib
import inspect
import json
import logging
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from cyclopts import Parameter
from pydantic.fields import FieldInfo

from jkv.errors import InvalidConfig
from jkv.server.options import ServerOptions
from jkv.settings import Settings
from jkv.userfiles import MAX_CONFIG_CHARS, read_text, read_toml

log = logging.getLogger(__name__)

_Level = Literal["debug", "info", "warning", "error"]


def with_flags(run: Callable[..., int | None], log_level: str) -> Callable[..., int | None]:
    """Wraps a command for the parser.

    A keyword parameter whose type is a `Settings` class becomes one flag for each field. The command also
    gains `--log-level` and, if it has such a parameter, `--config`, whose keys are the names of its flags.
    """
    hints = typing.get_type_hints(run, include_extras=True)
    groups = {k: hint for k, hint in hints.items() if inspect.isclass(hint) and issubclass(hint, Settings)}
    own = {
        name: parameter.replace(annotation=_without_negative(hints[name], parameter.default))
        for name, parameter in inspect.signature(run).parameters.items()
        if name not in groups
    }
    fields = {
        name: (field, cls)
        for cls in groups.values()
        for name, field in cls.model_fields.items()
        if name not in own
    }
    takes_config = bool(groups) and "config" not in own

    def command(*args: Any, **flags: Any) -> int | None:
        given = signature.bind(*args, **flags).arguments
        for name in given.keys() & fields.keys():
            if dict in _member_types(fields[name][0].annotation):
                given[name] = _json_flag(name, given[name])
        skipped: list[str] = []
        if takes_config and (path := given.pop("config", None)):
            values, skipped = _read_config(path, signature, set(fields))
            given = values | given
        _start_logging(given.pop("log_level", log_level))
        if skipped:
            log.warning("%s: skipping %s, which only `jkv serve` uses", path, ", ".join(skipped))
        built = {
            key: cls(**{name: given[name] for name in cls.model_fields if name in given})
            for key, cls in groups.items()
        }
        bound = inspect.signature(run).bind_partial()
        bound.arguments.update({name: given[name] for name in own if name in given} | built)
        return run(*bound.args, **bound.kwargs)

    added = [_keyword("log_level", _Level, log_level, help="The least severe messages to show.")]
    if takes_config:
        added.append(_keyword("config", Path | None, None, help="A TOML file of these options. Flags win."))
    added += [_flag(name, field, cls) for name, (field, cls) in fields.items()]
    signature = inspect.Signature([*own.values(), *added])
    command.__signature__ = signature  # type: ignore[attr-defined]
    command.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    command.__doc__ = run.__doc__
    return command


def _without_negative(hint: Any, default: Any) -> Any:
    """Only a switch that is on by default needs a --no- form."""
    return hint if default is True else Annotated[hint, Parameter(negative=(), show_default=bool(default))]


def _keyword(name: str, hint: Any, default: Any, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[hint, Parameter(**settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(name: str, field: FieldInfo, cls: type[Settings]) -> inspect.Parameter:
    kinds, text = list(_member_types(field.annotation)), " ".join((field.description or "").split())
    default = field.get_default(call_default_factory=True)
    hint: Any = kinds[0]
    if dict in kinds:
        hint, text = str, f"{text} JSON, or a file of it."
    elif tuple in kinds:
        hint, text = list[int] if int in kinds else list[str], f"{text} Repeat it for several."
    elif hint is pydantic.ByteSize:
        hint, default = str, default.human_readable()
    shown = default not in (None, (), {}, "") and default is not False
    return _keyword(
        name,
        hint | None,
        default if shown else None,
        help=text,
        group={"EngineOptions": "Engine", "SamplingParams": "Sampling"}.get(cls.__name__, "Parameters"),
        negative=None if default is True else (),
        show_default=shown,
        allow_leading_hyphen=tuple in kinds,
        json_list=False,
    )


def _member_types(hint: Any) -> Iterator[Any]:
    """The plain types and literals that an annotation is made of, outermost first."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is None or origin is Literal:
        yield hint
        return
    if origin in (dict, tuple):
        yield origin
    for argument in arguments[:1] if origin is Annotated else arguments:
        yield from _member_types(argument)


def _json_flag(name: str, value: str) -> Any:
    text = value if value.lstrip().startswith("{") else read_text(value, max_chars=MAX_CONFIG_CHARS)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidConfig(f"--{name.replace('_', '-')} is not valid JSON: {error}") from None


def _read_config(
    path: Path, signature: inspect.Signature, checked_later: set[str]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the file's values, and the server-only keys, which other commands skip."""
    known = [name for name, each in signature.parameters.items() if each.default is not each.empty]
    known.remove("config")
    values, skipped = {}, []
    for key, value in read_toml(path).items():
        name = key.replace("-", "_")
        if name not in known and name in ServerOptions.model_fields:
            skipped.append(key)
            continue
        if name not in known:
            nearest = difflib.get_close_matches(name, [*known, *ServerOptions.model_fields], n=1, cutoff=0)[0]
            raise InvalidConfig(f"{path}: unknown key {key[:60]!r}; the nearest valid name is {nearest!r}")
        if name in values:
            raise InvalidConfig(f"{path}: {name} is set twice")
        try:
            hint = Any if name in checked_later else signature.parameters[name].annotation
            values[name] = pydantic.TypeAdapter(hint).validate_python(value)
        except pydantic.ValidationError as error:
            raise InvalidConfig(f"{path}: {key}: {error.errors()[0]['msg']}") from None
    return values, skipped


def _start_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("jkv").setLevel(level.upper())
