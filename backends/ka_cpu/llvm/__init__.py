"""From a lowered kernel to LLVM IR text. `module.generate` gives the order. A warm start imports none of this."""
