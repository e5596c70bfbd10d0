"""Which examples make a step, and how they lie in a batch. Everything here stays on the host."""
