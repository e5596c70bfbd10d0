"""The Trainer integration: Steelyard inside transformers' `Trainer`. See docs/reference/trainer.md."""

from steelyard.hf.callback import EvalCallback
from steelyard.hf.trainer import WeightedLossMixin, WeightedTrainer

__all__ = ["EvalCallback", "WeightedLossMixin", "WeightedTrainer"]
