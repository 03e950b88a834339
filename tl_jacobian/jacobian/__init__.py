"""Residual-stream Jacobians: how they are computed, and what is measured on them."""
