"""Passes over a program record, one a file. `pipeline` orders them."""
