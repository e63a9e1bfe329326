"""Single kernels and their gradients, beside JAX."""
