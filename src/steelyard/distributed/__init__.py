"""Training and evaluation on several ranks: the process group, and FSDP2."""
