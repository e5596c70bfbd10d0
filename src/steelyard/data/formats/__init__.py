"""The dataset formats, one to a module. `data/format.py` says what each provides."""
