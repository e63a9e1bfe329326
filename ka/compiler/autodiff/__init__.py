"""Differentiation of the IR. A derivative is an ordinary kernel with more arguments."""
