"""A picture from a Diffusers pipeline. The first run captures it, and later runs restore it.

python examples/text_to_image.py "A lighthouse at dawn" picture.png --model NAME
"""

import argparse
from typing import Any

from ray_ckpt import Engine


class Painter:
    def __init__(self, name: str) -> None:
        import torch
        from diffusers import DiffusionPipeline

        has_gpu = torch.cuda.is_available()
        precision = torch.float16 if has_gpu else torch.float32
        self.pipeline = DiffusionPipeline.from_pretrained(name, torch_dtype=precision)
        self.pipeline.to("cuda" if has_gpu else "cpu")
        self.pipeline.set_progress_bar_config(disable=True)

    def canary(self) -> bytes:
        """It also warms the pipeline up before the capture. Two steps keep a restore quick."""
        return self._picture("A test", steps=2, seed=0).tobytes()

    def paint(self, prompt: str, steps: int, seed: int, path: str) -> None:
        self._picture(prompt, steps, seed).save(path)

    def _picture(self, prompt: str, steps: int, seed: int) -> Any:
        import torch

        generator = torch.Generator().manual_seed(seed)
        return self.pipeline(prompt, num_inference_steps=steps, generator=generator).images[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A picture from a Diffusers pipeline.")
    parser.add_argument("prompt")
    parser.add_argument("output")
    parser.add_argument("--model", required=True, help="the name or folder of a pipeline")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with Engine.start(Painter, args=(options.model,)) as engine:
        print(engine.info.describe("The pipeline"))
        engine.call("paint", options.prompt, options.steps, options.seed, options.output)
