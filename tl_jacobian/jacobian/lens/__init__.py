"""Fitting the host's Jacobian lens. docs/following.md says where the time goes."""
