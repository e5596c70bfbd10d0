"""Every setting, under the one name that it has in Python, in YAML and as a flag. `base` validates them."""
