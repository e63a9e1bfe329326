"""Makes, links and loads machine code for the host."""
