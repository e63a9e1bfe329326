"""Makes one kernel from several whose ranges and layouts are known."""
