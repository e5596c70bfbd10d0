"""All settings. Each has the same name in Python, in YAML and as a flag. `base.parse` validates them."""
