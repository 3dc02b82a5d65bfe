"""How work runs: compiled kernels, threads, memory and progress."""
