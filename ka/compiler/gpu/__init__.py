"""C for GPUs. `plan` runs the passes and analyses, `printer` spells their result, and `program` launches it."""
