"""Speed on a CPU, against the peers. `races.py` runs the races, and the other files hold the contestants."""
