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
            items = error.errors()[:5]
            causes = list(map(self._explain, items))
            if any(item["type"] == "extra_forbidden" and not self._nearest(item) for item in items):
                causes.append(f"the valid names are {', '.join(type(self).model_fields)}")
            raise self._error("; ".join(causes)) from None

    def replace(self, /, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    @classmethod
    def _nearest(cls, item: Any) -> str | None:
        return next(
            iter(difflib.get_close_matches(str(item["loc"][-1])[:60].lower(), cls.model_fields)), None
        )

    @classmethod
    def _explain(cls, item: Any) -> str:
        where = ".".join(str(part)[:60] for part in item["loc"])
        if item["type"] == "extra_forbidden":
            nearest = cls._nearest(item)
            return f"unknown setting {where!r}" + (
                f"; the nearest valid name is {nearest!r}" if nearest else ""
            )
        message = item["msg"].removeprefix("Value error, ")
        return f"{where}: {message}" if where else message
