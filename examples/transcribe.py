"""Speech to text with Whisper. The first run captures the loaded model, and later runs restore it.

    python examples/transcribe.py speech.wav --model openai/whisper-small

It needs Transformers, soundfile and SciPy, and reads recordings of up to 30 seconds.
"""

import argparse

from ray_ckpt import Engine

RATE = 16_000  # the samples a second that Whisper takes


class Transcriber:
    def __init__(self, name: str) -> None:
        import torch
        from transformers import AutoProcessor, WhisperForConditionalGeneration

        self.processor = AutoProcessor.from_pretrained(name)
        self.model = WhisperForConditionalGeneration.from_pretrained(name)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")

    def canary(self) -> str:
        """It also warms the model up before the capture."""
        return self._text_of([0.0] * RATE, RATE)

    def transcribe(self, path: str) -> str:
        import soundfile

        samples, rate = soundfile.read(path, always_2d=True)
        if len(samples) > 30 * rate:
            raise ValueError(f"{path} is longer than 30 seconds. Cut it into parts.")
        return self._text_of(samples.mean(axis=1), rate)

    def _text_of(self, samples: list[float], rate: int) -> str:
        from scipy.signal import resample_poly

        audio = resample_poly(samples, RATE, rate)
        inputs = self.processor(audio, sampling_rate=RATE, return_tensors="pt")
        tokens = self.model.generate(**inputs.to(self.model.device, self.model.dtype))
        return self.processor.decode(tokens[0], skip_special_tokens=True).strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Speech to text with Whisper.")
    parser.add_argument("recording")
    parser.add_argument("--model", default="openai/whisper-small", help="a name or a folder")
    options = parser.parse_args()
    with Engine.start(Transcriber, args=(options.model,)) as engine:
        print(engine.info.describe("Whisper"))
        print(engine.call("transcribe", options.recording))
