"""A row's fields, their values, templates over them, and the columns that nothing uses."""
