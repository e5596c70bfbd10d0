"""Files, hub data sets, splits and streams, with a reader for each type of file."""
