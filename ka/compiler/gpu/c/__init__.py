"""Spells a planned kernel as CUDA C or OpenCL C."""
