"""From forward passes to checked operators."""
