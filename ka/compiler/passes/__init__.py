"""Transformations and analyses of the IR, one to a file. `pipeline` gives their order."""
