"""The `tl-jacobian` commands."""

from tl_jacobian.cli.app import main

__all__ = ["main"]
