"""The two ways to differentiate a block, and the checks that choose between them."""
