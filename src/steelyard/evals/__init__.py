"""Evaluation: `sets` prepares each set, its module in `evaluators` judges it, and `runner` runs the model for that."""
