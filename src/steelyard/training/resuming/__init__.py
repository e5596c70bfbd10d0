"""What lets a run go on later: its identity, saving and restoring its state, and what `resume` finds in a folder."""
