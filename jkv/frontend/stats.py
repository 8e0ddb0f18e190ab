"""The statistics of several engines as one."""

from collections.abc import Mapping, Sequence
from typing import Any


def combine_stats(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Counts are summed, and ratios are those of the sums, so that an idle engine changes none."""
    if len(each) < 2:
        return dict(*each)
    sums = {name: sum(stats.get(name, 0) for stats in each) for name in each[0]}
    draws = sum(s["generated_tokens"] / s["tokens_per_step"] for s in each if s.get("tokens_per_step"))
    ratios = {
        "acceptance_rate": sums.get("accepted_tokens", 0) / (sums.get("drafted_tokens") or 1),
        "tokens_per_step": sums.get("generated_tokens", 0) / (draws or 1),
        "kv_bytes_per_token": each[0].get("kv_bytes_per_token"),
    }
    return sums | {name: value for name, value in ratios.items() if name in sums}
