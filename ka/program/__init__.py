"""Work as data: recording it, and replaying it."""
