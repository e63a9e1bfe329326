"""Chooses which launches of a record become one. `ka.compiler.fusion` writes their kernels."""
