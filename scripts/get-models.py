"""Put models in the Hugging Face cache, for runs that have no network."""

import argparse
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download

WANTED = ["*.json", "*.txt", "model.safetensors"]
UNWANTED = ["[!0-9]*/*"]  # all folders but those of sentence-transformers, such as 1_Pooling
ATTEMPTS = 6


def download(name: str) -> str:
    folder = snapshot_download(name, allow_patterns=WANTED, ignore_patterns=UNWANTED)
    # When the hub fails, the client returns what it has cached, even half a download.
    if not Path(folder, "model.safetensors").exists():
        raise FileNotFoundError(f"{folder} has no model.safetensors")
    return folder


def download_with_retries(name: str, pause: float) -> str:
    """Retries every error. The client gives up on a 404, which a hub may answer only briefly."""
    for _ in range(ATTEMPTS - 1):
        try:
            return download(name)
        except Exception as error:
            print(f"{name}: {type(error).__name__}. Retrying in {pause:g} s.", file=sys.stderr)
        time.sleep(pause)
        pause *= 2
    return download(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--pause", type=float, default=2, help="seconds before the first retry")
    options = parser.parse_args()
    for name in options.names:
        try:
            print(download_with_retries(name, options.pause))
        except Exception as error:
            sys.exit(
                f"Cannot download {name} in {ATTEMPTS} attempts: {error}\n"
                "Check the name and the network, or set HF_ENDPOINT to a mirror."
            )


if __name__ == "__main__":
    main()
