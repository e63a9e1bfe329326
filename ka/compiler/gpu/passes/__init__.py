"""The passes and analyses that only GPUs need. `plan` gives their order."""
