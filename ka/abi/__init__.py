"""What passes between the runtime and a backend: the contract, the argument block and reports."""
