"""`python -m flashover`, which is also what torchrun starts."""

from flashover.cli import main

if __name__ == "__main__":
    main()
