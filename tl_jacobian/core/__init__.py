"""Types and plumbing that every analysis shares. Nothing here knows about transformers."""
