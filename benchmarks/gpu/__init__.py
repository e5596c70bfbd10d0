"""Speed and memory on a GPU. `races.py` runs the races, and the other files hold the contestants."""
