"""Facts that decide how a kernel is vectorised and scheduled."""
