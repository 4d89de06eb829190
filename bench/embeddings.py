"""The same as `kbench embeddings`."""

from kbench.cli import main

if __name__ == "__main__":
    main("embeddings")
