"""Downloads the model that the tests serve, into the folder given."""

import sys

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

snapshot_download(MODEL, cache_dir=sys.argv[1], allow_patterns=["*.json", "merges.txt", "model.safetensors"])
