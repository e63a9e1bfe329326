"""Warm launches without Python's dispatch.

After a few calls that are alike, `plans` writes down what made them alike, in the format of `tables`. Machine code
takes the place of `Kernel.__call__`: `matching` checks a call against the plans and fills the argument block, and
`launcher` calls the backend's native entry. A call that fits but needs more, as under a recorder or on a side stream,
goes by `handover` to `submit`. Any call that fits no plan takes the Python path, which alone decides what is legal.
`sites` decides when to plan, and `switch` loads the machine code once `offsets` has probed the objects that it reads.
"""
