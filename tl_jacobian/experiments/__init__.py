"""Experiments that chain the analyses with steering."""
