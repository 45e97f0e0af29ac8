"""get-models.py NAME...: put models in the Hugging Face cache, for runs that have no network."""

import sys

from huggingface_hub import snapshot_download

for name in sys.argv[1:]:
    wanted = ["*.json", "*.txt", "model.safetensors"]
    print(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
