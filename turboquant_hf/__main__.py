"""`python -m turboquant_hf` is `turboquant-hf`."""

from turboquant_hf.cli import main

if __name__ == "__main__":
    main()
