"""The public function `sample`."""

from typing import Any

import torch

from steelyard.api.arguments import ModelArguments, with_prompt_rows
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.evals.result_files import new_rows_file, rows_so_far
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.evals.sampling.grading import GradingFailed
from steelyard.evals.sampling.rows import SampleRows, for_sampling
from steelyard.evals.sampling.sampler import Sampler
from steelyard.evals.sets import read_eval_data
from steelyard.logging import run_scope
from steelyard.settings.evaluation import EvalSetSettings, SampleCall
from steelyard.settings.fast_paths import switched

_NOT_INHERITED = ("num_beams", "length_penalty", "early_stopping", "do_sample")  # they choose how to decode


@run_scope()
def sample(model: Any, tokenizer: Any, prompts: Any, **settings: Any) -> list[dict[str, Any]]:
    """Samples several answers to each prompt, and grades them. The rows can be passed directly to `train`.

    Args:
        model: A model, a name or a run's folder, as in `evaluate`.
        prompts: A list of strings, chats or rows; or data as `encode` takes it.
        **settings: `samples`, `reward`, `avoid`, `avoid_repeats`, and the generation and data settings in
            docs/reference/settings.md. `out` names a new file, to which the rows are also written. Without `seed`,
            sampling uses torch's random state.

    Returns:
        A dict for each answer. The answers to one prompt are consecutive. Each has the prompt's columns, `prompt`,
        `completion`, `reward`, `hit_cap`, `negative` (whether the answer is bad) and the `spans` to avoid.
        Without `reward`, a bad answer may also have an `edited_completion`. That is the answer with the spans removed,
        and it is trained as a good answer. If `reward` raises an error, the error's attribute `rows` holds the
        ungraded answers.
    """
    if "seed" not in settings:
        settings["seed"] = int(torch.randint(2**32, ()))
    return sample_rows(ModelArguments(model, tokenizer, settings), with_prompt_rows(prompts), ALONE)


def sample_rows(call: ModelArguments, prompts: Any, ranks: Ranks) -> list[dict[str, Any]]:
    """Does the work of `sample`. Only the main rank gets the rows."""
    parsed = call.parse(SampleCall, prompts, predicts=True, without=_NOT_INHERITED)
    file = new_rows_file(parsed.out, call.inputs(prompts)) if ranks.is_main else None
    if isinstance(prompts, list) and not prompts:
        return []
    shared = {name: value for name, value in parsed if name in EvalSetSettings.model_fields}
    settings = for_sampling(EvalSetSettings(**shared))
    data = read_eval_data("samples", prompts, settings, call.tokenizer, call.config, parsed.seed)
    sampler = Sampler(data, data.rows())
    maker = SampleRows(sampler)

    with rows_so_far(file.path if file else None) as sink:
        with evaluation_mode(call.model), switched(parsed.fast_paths):
            runner = Runner(call.model, call.tokenizer, "sample", parsed, sink, ranks)
            answers = sampler.draw_to_train(runner, maker.ungraded)
        if not ranks.is_main:
            return []
        try:
            rows = maker.graded(answers)
        except GradingFailed as error:
            error.place = f"{file.path}.so-far" if file else None
            raise
        if file:
            file.write(rows)
    return rows
