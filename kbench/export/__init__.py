"""Other tools' formats, read and written: PyTorch's v3, pytest-benchmark's, CSV and SQL."""
