"""The base of every validated group of settings: requests, engine options and config files."""

import difflib
from typing import Any, ClassVar, Self

import pydantic

from jkv.errors import Error, InvalidConfig


class Settings(pydantic.BaseModel):
    """Frozen, checked on construction, and failing with a jkv error that names the field."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )
    _error: ClassVar[type[Error]] = InvalidConfig

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise self._error("; ".join(self._explain(item) for item in error.errors()[:5])) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    @classmethod
    def _explain(cls, item: Any) -> str:
        where = ".".join(str(part)[:60] for part in item["loc"])
        if item["type"] == "extra_forbidden":
            nearest = difflib.get_close_matches(where, cls.model_fields, n=1, cutoff=0)
            return f"unknown setting {where!r}; the nearest valid name is {nearest[0]!r}"
        message = item["msg"].removeprefix("Value error, ")
        return f"{where}: {message}" if where else message
