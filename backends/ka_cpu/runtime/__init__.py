"""Runs compiled kernels: memory, threads and tiles."""
