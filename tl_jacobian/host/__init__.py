"""The only code that knows TransformerLens versions and model architectures."""
