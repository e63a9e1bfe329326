"""Rewrites of a lowered kernel that only the CPU needs."""
