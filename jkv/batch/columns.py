"""The columns that answers add to a table."""

from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from jkv.batch.outputs import OPTIONAL_PARTS, Outcome, outcome
from jkv.batch.rows import Json
from jkv.errors import InvalidConfig
from jkv.params import SamplingParams, output_count
from jkv.tables.cells import array_of

NAMES = ("generated_text", "finish_reason", "prompt_tokens", "completion_tokens", "error")
_SCORES = ("logprobs", "prompt_logprobs")


class AnswerColumns:
    def __init__(
        self, params: SamplingParams, fields: Collection[str], samples: int = 1, parts: Collection[str] = ()
    ) -> None:
        """`fields` are the columns that requests are made from. With the defaults, they decide the types.

        `samples` and `parts` are what answers turned out to hold: the most outputs, and the optional parts.
        """
        for name in _SCORES:
            if getattr(params, name) is not None or name in fields:
                raise InvalidConfig(f"a table has no column for {name}; `jkv batch` writes them to JSONL")
        self.several = max(samples, output_count(params)) > 1 or "n" in fields or "beam_width" in fields
        self.parts = {*parts, "tool_calls"} if "tools" in fields else set(parts)

    @property
    def fields(self) -> list[pa.Field]:
        text = pa.list_(pa.string()) if self.several else pa.string()
        kinds = dict(zip(NAMES, (text, text, pa.int64(), pa.int64(), pa.string()), strict=True))
        return list(pa.schema(kinds | {name: text for name in OPTIONAL_PARTS if name in self.parts}))

    def refuse_clash(self, table: str, columns: Collection[str], cure: str = "") -> None:
        for field in self.fields:
            if field.name in columns:
                raise InvalidConfig(
                    f"{table} has a column {field.name!r}, which the answers need; rename it{cure}"
                )

    def arrays(self, outputs: Sequence[Json]) -> list[pa.Array]:
        rows = [self._cells(outcome(output)) for output in outputs]
        return [array_of([row.get(field.name) for row in rows], field.type) for field in self.fields]

    def _cells(self, result: Outcome) -> Json:
        if result.error:
            return {"error": result.error["message"]}

        def of_samples(values: list[Any]) -> Any:
            return values if self.several else values[0]

        return {
            "generated_text": of_samples([sample.text for sample in result.samples]),
            "finish_reason": of_samples([sample.finish_reason for sample in result.samples]),
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": result.completion_tokens,
            "tool_calls": of_samples([sample.tool_calls or None for sample in result.samples]),
            "reasoning": of_samples([sample.reasoning for sample in result.samples]),
        }
