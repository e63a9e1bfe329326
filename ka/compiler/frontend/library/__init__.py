"""The functions and methods that a kernel may call."""
