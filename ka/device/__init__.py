"""Finding devices, and the order and timing of their work."""
