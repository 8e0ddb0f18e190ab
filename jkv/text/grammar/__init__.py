"""Constrained output, through llguidance.

A grammar can crash the process that compiles it, so it takes these steps:

1. `constraints` checks a request's constraint against the stated limits, without llguidance.
2. `prover` sends it to a `worker` process, which puts it through a `trial`.
3. Only then does the engine compile it, and `matchers` give the masks of legal tokens.

The worker imports this package, so nothing here imports NumPy or pydantic.
"""

from jkv.text.grammar.constraints import (
    MAX_CONSTRAINT_CHARS,
    MAX_REGEX_PARTS,
    MAX_SCHEMA_DEPTH,
    grammar_for,
    is_constrained,
)
from jkv.text.grammar.matchers import Grammars, Matcher, fill_masks
from jkv.text.grammar.prover import TRIAL_BYTES, TRIAL_SECONDS, Prover, with_proof

__all__ = [
    "MAX_CONSTRAINT_CHARS",
    "MAX_REGEX_PARTS",
    "MAX_SCHEMA_DEPTH",
    "TRIAL_BYTES",
    "TRIAL_SECONDS",
    "Grammars",
    "Matcher",
    "Prover",
    "fill_masks",
    "grammar_for",
    "is_constrained",
    "with_proof",
]
