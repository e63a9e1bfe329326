"""Arrays, and the ways that their contents move."""
