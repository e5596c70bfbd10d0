"""An lm-eval back end: `lm_eval.simple_evaluate(model=SteelyardLM(model, tokenizer), tasks=[...])`.

`python -m steelyard.lm_eval` is lm-eval's own command, with `--model steelyard` added.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForMultimodalLM

from steelyard.data.store.builder import ExamplesBuilder
from steelyard.data.store.schema import EncodingStats, TokenizedExample
from steelyard.errors import SteelyardError
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.logging import warn_once
from steelyard.model.loading.adapters import adapter_base
from steelyard.model.loading.weights import auto_class, load_config_and_tokenizer, load_weights, resolve_model_path
from steelyard.settings.base import parse
from steelyard.settings.evaluation import ComputeSettings
from steelyard.settings.model import ModelSettings

try:
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("The lm-eval back end needs: pip install lm-eval") from error

__all__ = ["SteelyardLM"]


def _lm_eval_cannot_load(name: str) -> bool:
    """Whether `name` is an adapter, or a multimodal model that has no causal class."""
    if adapter_base(resolve_model_path(name)):
        return True
    with suppress(SteelyardError):  # lm-eval may have been given options that load it
        config, _ = load_config_and_tokenizer(name, ModelSettings())
        return auto_class(config) is AutoModelForMultimodalLM and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return False


@register_model("steelyard")
class SteelyardLM(HFLM):
    """lm-eval's Hugging Face back end, with log-likelihoods from Steelyard's scorer.

    Tokenisation, truncation and generation remain lm-eval's own. A live model keeps its mode and random state.

    Args:
        pretrained: A causal model, or the hub name or folder of a model or an adapter.
        tokenizer: The model's tokenizer, which is copied. By default it is loaded by the model's name.
        **options: Those of `HFLM`, and Steelyard's `precision` and `micro_batch_tokens`.
    """

    def __init__(self, pretrained: Any, tokenizer: Any = None, **options: Any) -> None:
        settings = {name: options.pop(name) for name in options.keys() & {"precision", "micro_batch_tokens"}}
        self._settings = parse(ComputeSettings, settings)
        tokenizer = copy.deepcopy(tokenizer)  # lm-eval gives it a pad token
        if isinstance(pretrained, str) and _lm_eval_cannot_load(pretrained):
            loading = ModelSettings(trust_remote_code=bool(options.get("trust_remote_code")))
            tokenizer = tokenizer or load_config_and_tokenizer(pretrained, loading)[1]
            pretrained = load_weights(pretrained, loading, to_evaluate=True)
        if isinstance(pretrained, str):
            super().__init__(pretrained, tokenizer=tokenizer, **options)
        else:
            with evaluation_mode(pretrained), _without_tying(pretrained):
                super().__init__(pretrained, tokenizer=tokenizer, **options)
        if self.backend != "causal":
            raise SteelyardError("The lm-eval back end takes causal models only. Use lm-eval's own `hf`.")

    def generate_until(self, *args: Any, **kwargs: Any) -> list[str]:
        with evaluation_mode(self.model):
            return super().generate_until(*args, **kwargs)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, override_bs: Any = None
    ) -> list[tuple[float, bool]]:
        builder = ExamplesBuilder()
        limit = self.max_length + 1  # the last token is only predicted, and is no input
        for _, context, continuation in requests:
            if not continuation:
                warn_once("lm-eval's tokenisation leaves a continuation without tokens. It scores 0.")
            weights = [0.0] * len(context) + [1.0] * len(continuation)
            builder.add_row("", {})
            builder.add_answer([TokenizedExample((context + continuation)[-limit:], weights[-limit:])], 0)
        examples = builder.finish(EncodingStats())
        results = [(0.0, True)] * len(requests)
        settings = self._settings.model_copy(update={"progress": not disable_tqdm})
        with evaluation_mode(self.model):
            for index, scores in Runner(self.model, self.tokenizer, "Scoring", settings).score(examples):
                results[index] = (float(scores.logprobs.sum()), bool(scores.is_argmax.all()))
                cache_key = requests[index][0]
                if cache_key is not None:
                    self.cache_hook.add_partial("loglikelihood", cache_key, results[index])
        return results


@contextmanager
def _without_tying(model: Any) -> Iterator[None]:
    """Disables `tie_weights`, which lm-eval calls. It fails on an lm_head with LoRA, and would tie an untied one."""
    vars(model)["tie_weights"] = lambda: None
    try:
        yield
    finally:
        del vars(model)["tie_weights"]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
