"""The loop: step, evaluate, record, save."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from steelyard.devices import input_device, seed_torch
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalResult
from steelyard.logging import warn
from steelyard.progress import progress_bar
from steelyard.training.checkpoint import Checkpoint
from steelyard.training.lines import RunawayAlarm, step_line
from steelyard.training.record import Record
from steelyard.training.schedule import learning_rate
from steelyard.training.signals import Interrupted, StopRequest
from steelyard.training.train_data import TrainData

_NAMED_ROWS = 16


class Loop:
    def __init__(self, train_data: TrainData, record: Record, total_steps: int) -> None:
        self.train_data, self.record, self.total_steps = train_data, record, total_steps
        self.train_step, self.watch = record.train_step, record.watch
        self.settings, self.ranks = record.settings, record.ranks
        self.stop, self.alarm = StopRequest(), RunawayAlarm()

    def begin(self, config: dict[str, Any]) -> None:
        # Step 0 may still refuse a setting, so an earlier run is replaced only after it.
        outcomes = self._evaluate(0)
        self.record.begin(config)
        if outcomes:
            self.record.add({"step": 0}, outcomes)
            self.record.after_step(0, last=False, stopping=False)
        self._run(0, None)

    def resume(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        warn(f"Resuming after step {checkpoint.state['step']:,}.")
        self._run(checkpoint.state["step"], self.record.resume(checkpoint, config))

    def _run(self, done: int, unrecorded: dict[str, Any] | None) -> None:
        settings, history = self.settings, self.record.history
        for line in history:
            self.alarm.see(line)
        before = (unrecorded or (history[-1] if history else {})).get("elapsed", 0.0)
        seen, busy, start = 0, 0.0, time.perf_counter() - before
        with (
            self.stop.listening(alone=self.ranks.size == 1, enabled=self.record.folder is not None),
            progress_bar(
                self.total_steps, settings.run_name or "train", "step", shown=settings.progress, done=done
            ) as bar,
        ):
            if unrecorded:
                self._finish_step(unrecorded)
            for step in range(done + 1, self.total_steps + 1):
                if self.watch.out_of_patience:
                    best = self.watch.progress
                    warn(f"Stopped after step {step - 1:,}: {best.metric} was best at step {best.best_step}.")
                    break
                began = time.perf_counter()
                line = self._step(step) | {"elapsed": time.perf_counter() - start}
                seen, busy = seen + line["tokens"], busy + time.perf_counter() - began
                bar.set_postfix_str(f"loss {line['loss']:.4f}, {seen / busy:,.0f} tokens/s", refresh=False)
                bar.update()
                self._finish_step(line)
            if settings.save_model and self.record.folder:
                self.record.save_model("model")
            else:
                self.train_step.check_weights()
        if self._asked_to_stop():  # too late to stop the run, but not whatever would follow it
            self.stop.leave()

    def _step(self, step: int) -> dict[str, Any]:
        train_data = self.train_data
        members, lr = train_data.step(step), learning_rate(step, self.total_steps, self.settings)
        result = self.train_step.step(
            step, [example for _, example in members], lr, lambda i: train_data.place(step, i)
        )
        if not result.applied:
            places = dict.fromkeys(train_data.place(step, number) for number in result.suspects[:_NAMED_ROWS])
            raise SteelyardError(
                f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, and was not applied. "
                f"Lower lr, use bf16 or fp32, or check its rows: {'; '.join(places)}."
            )
        line = {
            "step": step,
            **step_line(members, result, lr, by_sign=train_data.has_negatives, by_set=len(train_data.sets) > 1),
        }
        self.alarm.see(line)
        return line

    def _finish_step(self, line: dict[str, Any]) -> None:
        step, progress = line["step"], replace(self.watch.progress)
        try:
            # Evaluation can outlast the grace that a pre-empted machine gives, so it is left for later.
            due = self.watch.due(step, everything=step == self.total_steps)
            if due and self._asked_to_stop():
                raise Interrupted
            outcomes = {}
            if due:
                with self.stop.interruptible():
                    outcomes = self._evaluate(step)
        except Interrupted:
            self.watch.progress = progress
            self.record.save_checkpoint(step, unrecorded=line)
            self._leave(step)
        except Exception:
            if self.ranks.size == 1:  # several could not agree on it
                self.watch.progress = progress
                with suppress(SteelyardError):
                    self.record.save_checkpoint(step, unrecorded=line)
            self.record.add(line, {})
            raise
        self.record.add(line, outcomes)
        last = step == self.total_steps or self.watch.out_of_patience
        stopping = self._asked_to_stop() and not last
        self.record.after_step(step, last=last, stopping=stopping)
        if stopping:
            self._leave(step)

    def _evaluate(self, step: int) -> dict[str, EvalResult]:
        model, tokenizer = self.train_step.model, self.record.tokenizer
        seed_torch((self.settings.seed, step), input_device(model))  # a user's evaluator draws alike in every process
        outcomes = self.watch.evaluate(model, tokenizer, step, everything=step in (0, self.total_steps))
        if self.watch.out_of_patience:
            outcomes |= self.watch.evaluate(model, tokenizer, step, everything=True)
        return outcomes

    def _asked_to_stop(self) -> bool:
        return self.ranks.any(bool(self.stop.number))

    def _leave(self, step: int) -> NoReturn:
        warn(f"Stopped and saved after step {step:,}. To go on, load the model and train again, with resume.")
        self.ranks.barrier()  # a launcher ends all processes once one has left
        self.stop.leave()
