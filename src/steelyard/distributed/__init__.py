"""Several ranks: the process group, balancing their work, and FSDP2."""
