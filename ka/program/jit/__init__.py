"""`ka.jit`: matching a call to a recording, and making its results and effects again."""
