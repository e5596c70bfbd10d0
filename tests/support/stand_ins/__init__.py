"""Stand-ins for the libraries and kernels that need a GPU."""
