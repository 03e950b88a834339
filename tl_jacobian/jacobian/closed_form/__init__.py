"""A block's Jacobian from its weights and a few numbers for each prompt. docs/closed-form.md derives it."""
