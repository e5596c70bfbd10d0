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
    "sample",
    "score",
    "score_choices",
    "train",
]

if TYPE_CHECKING:
    from steelyard.api.evaluation import evaluate, generate, predict, score_choices
    from steelyard.api.inspection import inspect
    from steelyard.api.losses import logprobs, loss
    from steelyard.api.models import load
    from steelyard.api.sampling import sample
    from steelyard.api.scoring import score
    from steelyard.api.training import train
    from steelyard.data.encode import encode
    from steelyard.errors import SteelyardError
    from steelyard.evals.text.rouge import rouge
    from steelyard.example import Example
    from steelyard.training.output.result import TrainResult

# Names are imported on first use, so that `steelyard --help` does not wait for torch.
_MODULE_OF = {
    "Example": "example",
    "SteelyardError": "errors",
    "encode": "data.encode",
    "evaluate": "api.evaluation",
    "generate": "api.evaluation",
    "score_choices": "api.evaluation",
    "rouge": "evals.text.rouge",
    "sample": "api.sampling",
    "score": "api.scoring",
    "load": "api.models",
    "logprobs": "api.losses",
    "loss": "api.losses",
    "predict": "api.evaluation",
    "train": "api.training",
    "TrainResult": "training.output.result",
    "inspect": "api.inspection",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'steelyard' has no attribute {name!r}")
    return getattr(import_module(f"steelyard.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
