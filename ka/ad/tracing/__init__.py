"""Derivatives of Python functions that launch kernels: the function runs, and a tracer differentiates each launch."""
