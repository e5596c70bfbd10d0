"""One module for each `eval_kind`. A module names its subclass of `Evaluator` as `EVALUATOR`."""
