"""The dataset formats, one to a module. `base.py` says what each provides."""
