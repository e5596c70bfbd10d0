"""Which answers belong together: prompt ids, pairs, the shared mask and the holdout."""
