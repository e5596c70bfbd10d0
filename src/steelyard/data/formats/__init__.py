"""The dataset formats, one to a module. `data/formats/base.py` says what each provides."""
