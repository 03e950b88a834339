"""Whether a model keeps the independent parts of its world in orthogonal subspaces."""
