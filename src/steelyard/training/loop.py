"""The training loop: step, evaluate, log, save."""

import time
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from steelyard.device_memory import peak_memory_gb
from steelyard.devices import input_device, seed_torch, wider_than_fp16
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.running import EvalResult
from steelyard.logging import warn
from steelyard.progress import note, progress_bar
from steelyard.runs.checkpoint import Checkpoint
from steelyard.runs.records import read_metrics, read_overview
from steelyard.runs.run_dir import RunDir
from steelyard.settings.hints import spelled
from steelyard.settings.training import TrainSettings
from steelyard.training.callbacks import Callbacks
from steelyard.training.data.reference import ReferenceScores
from steelyard.training.data.step_provider import StepData, StepProvider
from steelyard.training.data.train_data import TrainData
from steelyard.training.early_stopping import EarlyStopping
from steelyard.training.evaluation import EvalSchedule
from steelyard.training.optim import learning_rate
from steelyard.training.output.loggers import RunLogger
from steelyard.training.output.negatives.probe import NegativesProbe
from steelyard.training.resuming.identity import LENGTH_SETTINGS
from steelyard.training.resuming.saver import Metrics, RunSaver
from steelyard.training.signals import Interrupted, StopRequest
from steelyard.training.step import DoesNotFit, StepResult, TrainStep
from steelyard.training.step_metrics import DivergenceWarning, step_metrics

_MAX_NAMED_ROWS = 16


class TrainLoop:
    """Owns the train step, the evaluations, the logger and the checkpoints. Every rank calls every method.

    This is the loop of `sy.train`. The integration with transformers' `Trainer` is in `steelyard.hf`.

    Args:
        identity: The settings and fingerprints that tell this run from another. Each checkpoint stores them.
        logger: The run's logger on the main rank, and None on the other ranks.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        data: TrainData,
        settings: TrainSettings,
        *,
        total_steps: int,
        ranks: Ranks,
        run_dir: RunDir | None,
        identity: dict[str, Any],
        reference: ReferenceScores,
        logger: RunLogger | None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.data = data
        self.settings = settings
        self.total_steps = total_steps
        self.ranks = ranks
        self.run_dir = run_dir
        self.logger = logger
        self.step_provider: StepProvider = data.step_provider
        self.train_step = TrainStep(model, ranks, settings)
        out = run_dir.path if run_dir else None
        self.evals = EvalSchedule(data, settings, out, ranks)
        self.early_stopping = EarlyStopping(settings, has_eval_sets=bool(data.eval_sets))
        self.callbacks = Callbacks(settings.callbacks, model, tokenizer, ranks)
        self.saver: RunSaver | None = None
        if run_dir:
            self.saver = RunSaver(
                model,
                tokenizer,
                data,
                settings,
                total_steps,
                ranks,
                run_dir,
                identity,
                self.train_step,
                self.early_stopping,
                reference,
            )
        self.stop_request = StopRequest()
        self.divergence = DivergenceWarning(settings)
        self.negatives_probe = NegativesProbe(model, tokenizer, settings, ranks, run_dir)
        self.history: list[Metrics] = []
        self._owns_folder = False

    def start(self, config: dict[str, Any]) -> None:
        """Trains from step 0. `config` is what `config.yaml` will hold."""
        # The first evaluation may still refuse a setting. It runs first, so that a refusal leaves no folder behind.
        results = self._evaluate(0)
        if self.run_dir and self.ranks.is_main:
            self.run_dir.begin(config)
        if self.logger:
            self.logger.begin(config, first_step=0)
        if not self.run_dir or self.run_dir.path == self.run_dir.home:
            self._take_over_folder()
        if results:
            self._log({"step": 0}, results)
            self._save_what_is_due(0, is_last=False, stopping=False)
        self._loop(0)

    def resume(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        """Continues training from a checkpoint."""
        assert self.saver is not None
        step = checkpoint.step
        unlogged = checkpoint.unlogged_metrics
        note(f"Resuming after step {step:,}.")
        if self.run_dir and self.ranks.is_main and step < self.total_steps:
            has_ended = read_overview(self.run_dir.path).get("ended") == "finished"
            last_lines = read_metrics(self.run_dir.path)[-1:] if has_ended else []
            if last_lines and last_lines[0]["step"] == step:
                self.run_dir.keep_final_model(step)
        self.history = self.saver.restore(checkpoint)
        for metrics in self.history:
            self.divergence.update(metrics)
        self._owns_folder = True
        if self.logger and self.run_dir:
            first_step = step if unlogged else step + 1
            self.logger.set_best_step(self.early_stopping.best_step)
            self.logger.begin(config, first_step)
            self.logger.start_trackers(first_step, [])
            self.run_dir.update_config({name: config[name] for name in LENGTH_SETTINGS})
        if self.early_stopping.is_best(step):
            self.saver.save_model("best")
        self._loop(step, unlogged)

    def _loop(self, done: int, unlogged: Metrics | None = None) -> None:
        """Runs the steps after `done`. If the evaluation after `done` was interrupted, `unlogged` has its metrics."""
        settings = self.settings
        last_logged = self.history[-1] if self.history else {}
        previous = unlogged or last_logged
        start = time.perf_counter() - previous.get("elapsed", 0.0)
        tokens = 0
        step_seconds = 0.0
        name = settings.run_name or "train"
        progress = progress_bar(self.total_steps, name, "step", shown=settings.progress, done=done)
        listening = self.stop_request.listening(single_rank=self.ranks.size == 1, enabled=self.run_dir is not None)
        with progress as bar, listening:
            if unlogged:
                self._after_step(unlogged)
            for step in range(done + 1, self.total_steps + 1):
                if self._stops_early(step - 1):
                    break
                step_start = time.perf_counter()
                metrics = self._step(step) | {"elapsed": time.perf_counter() - start}
                tokens += metrics["tokens"]
                step_seconds += time.perf_counter() - step_start
                bar.set_postfix_str(f"loss {metrics['loss']:.4f}, {tokens / step_seconds:,.0f} tokens/s", refresh=False)
                bar.update()
                self._take_over_folder()
                self._after_step(metrics)

            self._take_over_folder()
            self._finish()
        # A signal that came too late to stop this run must still stop whatever would follow it.
        if self._stop_is_requested():
            self.stop_request.exit()

    def _stops_early(self, done: int) -> bool:
        """Returns whether the run ends after step `done`, before its planned length, and tells the user why."""
        best = self.early_stopping
        if best.should_stop:
            note(f"Stopped after step {done:,}: {best.metric} was best at step {best.best_step}.")
        elif self.callbacks.should_stop:
            note(f"Stopped after step {done:,}, as a callback asked.")
        elif self.step_provider.is_exhausted:
            warn(f"Stopped after step {done:,}: the data has ended, and cannot be read again.")
        else:
            return False
        return True

    def _finish(self) -> None:
        """Measures what the negative weights did, and saves the final model."""
        effect = self.negatives_probe.measure_after(self.history)
        # The overview is written first, because a saved model may be the only sign that the run has ended.
        if self.logger:
            self.logger.set_negatives_effect(effect)
            self.logger.write_overview()
        if self.settings.save_model and self.saver:
            self.saver.save_model("model")
        else:
            self.train_step.check_weights()

    def _take_over_folder(self) -> None:
        """Makes the folder this run's. If that replaces an earlier run, it is called only after a step has worked."""
        if self._owns_folder:
            return
        self._owns_folder = True
        if self.run_dir and self.ranks.is_main:
            self.run_dir.replace_earlier_run()
        if self.logger:
            self.logger.start_trackers(0, self.history)

    def _step(self, step: int) -> Metrics:
        try:
            data = self.step_provider.step(step)
        except SteelyardError:  # a stream's bad row or a failed grader; every rank gets this error
            self._save_before(step, "Once that is fixed")
            raise
        if step == 1:
            self.negatives_probe.measure_before(self.data.sets)
        lr = learning_rate(step, self.total_steps, self.settings)
        try:
            data = self.train_step.with_kept_tokens(data)
            result = self.train_step(step, data, lr)
        except DoesNotFit:
            if self.ranks.size == 1:  # saving needs all ranks, and the others may not have run out of memory
                self._save_before(step, "With more memory")
            raise
        if not result.is_finite:
            raise self._non_finite_error(step, data, result)
        by_sign = self.data.has_negatives or any(example.weights.min() < 0 for example in data.examples)
        by_set = len(self.data.sets) > 1
        metrics = {"step": step} | step_metrics(data, result, lr, by_sign=by_sign, by_set=by_set) | dict(data.metrics)
        if self.train_step.device.type != "cpu":
            metrics["peak_memory_gb"] = peak_memory_gb(self.train_step.device)
        self.divergence.update(metrics)
        return metrics

    def _non_finite_error(self, step: int, data: StepData, result: StepResult) -> SteelyardError:
        is_finite = np.isfinite(result.example_losses).all(axis=1)
        # If every loss is finite then the gradient is at fault, and any example may have caused that.
        suspects = np.flatnonzero(~is_finite).tolist() or range(len(data.examples))
        places = dict.fromkeys(map(data.place, suspects[:_MAX_NAMED_ROWS]))
        precision = ""
        if self.settings.precision == "fp16":
            precision = f"or set precision to {wider_than_fp16(self.train_step.device)}; "
        elif self.settings.precision != "fp32":
            precision = "or set precision to fp32; "
        return SteelyardError(
            f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, and was not applied. "
            f"Lower lr; {precision}or check its rows: {'; '.join(places)}."
        )

    def _save_before(self, step: int, condition: str) -> None:
        """Saves the state from before a step that has failed. `condition` says what a resume needs first."""
        if self.run_dir and step > 1:
            self._save_checkpoint(step - 1)
            note(f"The run is saved after step {step - 1:,}. {condition}, continue with {spelled(resume=True)}.")

    def _after_step(self, metrics: Metrics) -> None:
        """Evaluates, logs and saves. If the evaluation does not finish, the step is saved and a resume repeats it."""
        step = metrics["step"]
        results = {}
        before = self.early_stopping.state_dict()
        try:
            self.callbacks("step", step, metrics)
            if self.evals.due(step, everything=self._is_last(step)):
                if self._stop_is_requested():  # evaluation can outlast a pre-empted machine's grace period
                    raise Interrupted
                with self.stop_request.interruptible():
                    results = self._evaluate(step)
        except Interrupted:
            self.early_stopping.load_state_dict(before)
            self._save_checkpoint(step, unlogged=metrics)
            self._exit(step)
        except Exception:
            if self.ranks.size == 1:  # saving needs all ranks, and the others may not have failed
                self.early_stopping.load_state_dict(before)
                with suppress(SteelyardError):
                    self._save_checkpoint(step, unlogged=metrics)
            self._log(metrics, {})
            raise
        self._log(metrics, results)
        is_last = self._is_last(step)
        stopping = self._stop_is_requested() and not is_last
        self._save_what_is_due(step, is_last=is_last, stopping=stopping)
        if stopping:
            self._exit(step)

    def _evaluate(self, step: int) -> dict[str, EvalResult]:
        # With this seed, a user's evaluator draws the same random numbers on every rank.
        seed_torch((self.settings.seed, step), input_device(self.model))
        results: dict[str, EvalResult] = {}
        # An evaluation may end the run. The next pass of this loop then evaluates the sets that were not due.
        while True:
            everything = step == 0 or self._is_last(step)
            new = self.evals.run(self.model, self.tokenizer, step, everything=everything)
            if not new:
                break
            metrics = {name: value for result in new.values() for name, value in result.metrics.items()}
            if self.early_stopping.enabled:
                # A user's evaluator may give each rank other values, and the ranks must agree on when to stop.
                self.early_stopping.update(self.ranks.broadcast(metrics), step)
            self.callbacks("evaluation", step, metrics)
            results |= new
        return results

    def _log(self, metrics: Metrics, results: dict[str, EvalResult]) -> None:
        for result in results.values():
            metrics |= result.metrics
        self.history.append(metrics)
        if self.logger:
            self.logger.set_best_step(self.early_stopping.best_step)
            self.logger.log(metrics, results)

    def _is_last(self, step: int) -> bool:
        is_stopped = self.early_stopping.should_stop or self.callbacks.should_stop or self.step_provider.is_exhausted
        return step == self.total_steps or is_stopped

    def _save_what_is_due(self, step: int, *, is_last: bool, stopping: bool) -> None:
        if not self.saver:
            return
        is_cut_short = self.callbacks.should_stop and step < self.total_steps
        is_due = self.saver.is_checkpoint_due(step, is_last=is_last, is_cut_short=is_cut_short)
        if step and (is_due or stopping):
            self._save_checkpoint(step)
        if self.early_stopping.is_best(step):
            self.saver.save_model("best")

    def _save_checkpoint(self, step: int, unlogged: Metrics | None = None) -> None:
        if self.saver:
            self.saver.save_checkpoint(step, is_last=self._is_last(step), unlogged=unlogged)

    def _stop_is_requested(self) -> bool:
        return self.ranks.any(bool(self.stop_request.signal_number))

    def _exit(self, step: int) -> NoReturn:
        note(f"Stopped and saved after step {step:,}. To continue, start the run again with {spelled(resume=True)}.")
        self.ranks.barrier()  # a launcher kills all ranks as soon as one has exited
        self.stop_request.exit()
