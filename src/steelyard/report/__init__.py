"""Views for the terminal and for notebooks."""
