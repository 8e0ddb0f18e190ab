"""Gives a checkpoint fewer KV heads or a latent cache: convert, train, export, measure."""

from jkv.uptrain.config import TrainConfig
from jkv.uptrain.conversion import Conversion, convert
from jkv.uptrain.evaluation import perplexity
from jkv.uptrain.runs import export
from jkv.uptrain.training import Diverged, train

__all__ = ["Conversion", "Diverged", "TrainConfig", "convert", "export", "perplexity", "train"]
