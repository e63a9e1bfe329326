"""Whole programs under `ka.jit`, beside the same under `jax.jit`."""
