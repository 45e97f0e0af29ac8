"""Download models into the Hugging Face cache, for the demo and tests, which have no network."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

WANTED = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]
UNWANTED = ["[!0-9]*/*"]  # all folders but those of sentence-transformers, such as 1_Pooling
ATTEMPTS = 6


def download(name: str) -> str:
    folder = snapshot_download(name, allow_patterns=WANTED, ignore_patterns=UNWANTED)
    # When the hub fails, the client returns what it has cached, even half a download.
    if missing := [file for file in weight_files(folder) if not Path(folder, file).exists()]:
        raise FileNotFoundError(f"its weights, {missing[0]}, did not arrive")
    return folder


def weight_files(folder: str) -> list[str]:
    """A large model has its weights in several files, and an index that lists them."""
    index = Path(folder, "model.safetensors.index.json")
    if not index.exists():
        return ["model.safetensors"]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def download_with_retries(name: str, pause: float) -> str:
    """The client gives up on a 404, but a hub may answer that only briefly, so it is retried."""
    for _ in range(ATTEMPTS - 1):
        try:
            return download(name)
        except HFValidationError:  # no model can have this name
            raise
        except Exception as error:
            print(f"{name}: {type(error).__name__}. Retrying in {pause:g} s.", file=sys.stderr)
        time.sleep(pause)
        pause *= 2
    return download(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME", help="a folder needs no download")
    parser.add_argument("--pause", type=float, default=2, help="seconds before the first retry")
    options = parser.parse_args()
    for name in options.names:
        try:
            print(name if os.path.isdir(name) else download_with_retries(name, options.pause))
        except Exception as error:
            sys.exit(
                f"Cannot download {name}: {error}\n"
                "Check the name and the network, or set HF_ENDPOINT to a mirror that has it. "
                "The demo can use any language model with safetensors weights: "
                "make demo MODEL=NAME_OR_FOLDER"
            )


if __name__ == "__main__":
    main()
