"""Derivatives that come from rules and solves, and whole Jacobians."""
