"""Extended logit matrices, their rank, and generation from other prompts."""
