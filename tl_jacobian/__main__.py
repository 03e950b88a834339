"""`python -m tl_jacobian`, and `torchrun -m tl_jacobian`."""

from tl_jacobian.cli import main

if __name__ == "__main__":
    main()
