"""Fine-tune and evaluate Hugging Face models with a weight on every token."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steelyard.version import __version__ as __version__

__all__ = [
    "Example",
    "SteelyardError",
    "TrainResult",
    "encode",
    "evaluate",
    "generate",
    "inspect",
    "load",
    "logprobs",
    "loss",
    "predict",
    "rouge",
    "score_choices",
    "train",
]

if TYPE_CHECKING:
    from steelyard.data.encode import encode
    from steelyard.errors import SteelyardError
    from steelyard.evals.api import evaluate, generate, predict, score_choices
    from steelyard.evals.text.rouge import rouge
    from steelyard.example import Example
    from steelyard.losses.api import logprobs, loss
    from steelyard.model.loading import load
    from steelyard.training.api import train
    from steelyard.training.inspection import inspect
    from steelyard.training.result import TrainResult

# Names are imported on first use, so that `steelyard --help` does not wait for torch.
_HOMES = {
    "Example": "example",
    "SteelyardError": "errors",
    "encode": "data.encode",
    "evaluate": "evals.api",
    "generate": "evals.api",
    "score_choices": "evals.api",
    "rouge": "evals.text.rouge",
    "load": "model.loading",
    "logprobs": "losses.api",
    "loss": "losses.api",
    "predict": "evals.api",
    "train": "training.api",
    "TrainResult": "training.result",
    "inspect": "training.inspection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'steelyard' has no attribute {name!r}")
    return getattr(import_module(f"steelyard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
