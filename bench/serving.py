"""The same as `kbench pipeline`, `kbench serve` and `kbench llm`: name one, then give its options."""

from kbench.cli import main

if __name__ == "__main__":
    main()
