"""What training does to a model's answers. Run one with `python -m benchmarks.quality.NAME`."""
