"""Trains on the model's own answers. Each round samples answers, grades them, and trains on them."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steelyard.data.reading import EDITED
from steelyard.data.store.table import Examples
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.evals.sampling.grading import GradingFailed
from steelyard.fileio import json_line, write_atomic
from steelyard.logging import each_kind_once
from steelyard.progress import show
from steelyard.runs.manifest import free_name
from steelyard.runs.run_dir import RunDir
from steelyard.training.data.encoding import with_weight
from steelyard.training.data.prompts import TrainingPrompts
from steelyard.training.data.step_provider import SampledSteps, StepData, StepProvider


@dataclass(frozen=True)
class Trainee:
    """What a round needs of the run, once its model is ready.

    Attributes:
        prepare: Adds the objective's columns, such as the reference scores, to a round's examples. Its second
            argument says whether the run was resumed in the middle of this round.
    """

    model: Any
    precision: str
    run_dir: RunDir | None
    prepare: Callable[[dict[str, Examples], bool], Mapping[str, Examples]]


class Rounds(StepProvider):
    """Provides the steps of all rounds.

    Every round has the same number of steps, so that the learning rate's schedule is known from the start.

    Attributes:
        steps: The steps of the current round, or None before the first round.
    """

    def __init__(self, prompts: TrainingPrompts, ranks: Ranks) -> None:
        self.prompts = prompts
        self.ranks = ranks
        settings = prompts.settings
        self.settings = settings
        self.count = settings.rounds or 1
        steps_per_epoch = math.ceil(prompts.num_answers / settings.batch_size)
        self.steps_per_round = math.ceil(settings.epochs * steps_per_epoch)
        if settings.max_steps:
            self.steps_per_round = math.ceil(settings.max_steps / self.count)
        self.trainee: Trainee | None = None
        self.steps: SampledSteps | None = None
        self._round = 0
        self._checksums: dict[str, int] = {}  # the checksum of the last round's samples, keyed by its number
        self._warned_of: set[str] = set()

    def step(self, number: int) -> StepData:
        earlier_rounds, earlier_steps = divmod(number - 1, self.steps_per_round)
        metrics: dict[str, Any] = {"round": earlier_rounds + 1}
        if self._round != earlier_rounds + 1:
            metrics |= self._begin_round(earlier_rounds + 1, is_resumed=earlier_steps > 0)
        assert self.steps is not None
        return self.steps.step(earlier_steps + 1)._replace(metrics=metrics)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_round == 0

    def state_dict(self) -> dict[str, int]:
        return self._checksums

    def load_state_dict(self, state: Any, other_release: str | None = None) -> None:
        self._checksums = dict(state)

    def _begin_round(self, number: int, *, is_resumed: bool) -> dict[str, Any]:
        """Samples a round and returns its metrics. A resumed round reads its saved samples, and has no metrics."""
        assert self.trainee is not None
        text = self.ranks.on_main(lambda: self._stored(number)) if is_resumed else self._sample(number)
        rows = [json.loads(line) for line in text.split("\n") if line]
        if all(row["negative"] and EDITED not in row for row in rows):
            raise SteelyardError(
                f"Round {number} has no good sample at all, and negatives alone would ruin the model. Check reward "
                "and avoid on the output of sample; raise samples, temperature or max_new_tokens; or first train on "
                "some good answers."
            )
        settings = self.settings.model_copy(update={"seed": self._seed(number)})
        with each_kind_once(self._warned_of):
            examples = self.prompts.encode(rows, self.ranks).examples
            self.steps = SampledSteps({self.prompts.name: with_weight(examples, f"round {number}")}, settings)
        self.steps.sets.update(self.trainee.prepare(self.steps.sets, is_resumed))
        self._round = number
        self._checksums = {str(number): zlib.crc32(text.encode())}
        return {} if is_resumed else self._summary(number, rows)

    def _sample(self, number: int) -> str:
        """Returns the round's rows as JSON lines. Training parses that text, exactly as a resumed run would."""
        assert self.trainee is not None
        model = self.trainee.model
        changes = {"seed": self._seed(number), "precision": self.trainee.precision}
        settings = self.settings.for_scoring().model_copy(update=changes)
        sampler = self.prompts.sampler
        runner = Runner(model, sampler.tokenizer, f"round {number}", settings, None, self.ranks)
        with evaluation_mode(model):
            answers = sampler.draw_to_train(runner)
            text = self.ranks.on_main(lambda: self._graded(answers))
        run_dir = self.trainee.run_dir
        if run_dir and self.ranks.is_main:
            run_dir.manifest.write(_path(run_dir, number), text)
        return text

    def _graded(self, answers: Any) -> str:
        assert self.trainee is not None
        try:
            return "".join(map(json_line, self.prompts.rows.graded(answers)))
        except GradingFailed as error:
            if self.trainee.run_dir:
                # The file is not listed as one of the run's own, because a new start would then remove it.
                path = free_name(self.trainee.run_dir.home / "ungraded.jsonl")
                error.place = path
                write_atomic(path, map(json_line, error.rows))
            raise

    def _stored(self, number: int) -> str:
        assert self.trainee is not None
        assert self.trainee.run_dir is not None
        path = _path(self.trainee.run_dir, number)
        content = path.read_bytes() if path.is_file() else b""
        if zlib.crc32(content) != self._checksums.get(str(number)):
            raise SteelyardError(
                f"resume: {path} is missing or has changed, and the run stopped in the middle of that round. Restore "
                "it; or train on it as ordinary data, in a new run."
            )
        return content.decode()

    def _summary(self, number: int, rows: list[dict[str, Any]]) -> dict[str, Any]:
        is_good = np.array([not row["negative"] for row in rows]).reshape(-1, self.prompts.samples)
        is_edited = np.array([EDITED in row for row in rows]).reshape(is_good.shape)
        without_good = int((~(is_good | is_edited).any(axis=1)).sum())
        if self.settings.progress:
            more = f", and {is_edited.sum():,} more without their avoided phrase" if is_edited.any() else ""
            show(f"Round {number} of {self.count}: {is_good.sum():,} of {is_good.size:,} samples are good{more}.")
        return {
            "sample_reward": float(np.mean([row["reward"] for row in rows])),
            "good_samples": float(is_good.mean()),
            "samples_at_cap": float(np.mean([row["hit_cap"] for row in rows])),
            "prompts_without_good_sample": without_good,
        }

    def _seed(self, number: int) -> int:
        """Returns a seed that differs from round to round, and from the one that samples the evaluation sets."""
        return int(np.random.RandomState([self.settings.seed, number]).randint(2**31))


def _path(run_dir: RunDir, number: int) -> Path:
    return run_dir.path / "samples" / f"round-{number:03d}.jsonl"
