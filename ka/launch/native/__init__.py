"""Warm launches without Python.

After a few launches that are alike, `plans` writes down what made them alike as a table. `launcher` is one function in
machine code, which takes the place of `Kernel.__call__`: it checks a call against the kernel's tables, fills the
argument block and calls the backend's native entry. Any call that fits no table takes the Python path, which alone
decides what is legal and raises every error. `switch` turns all this on and off.

`toolchain`, `linker` and `image` make and load machine code, for the CPU backend too.
"""
