"""A Stable Diffusion pipeline with random weights: a tiny one, or one of version 1.5's size."""

import string


def write(folder, is_full_size):
    import torch
    from diffusers import (
        AutoencoderKL,
        DDIMScheduler,
        StableDiffusionPipeline,
        UNet2DConditionModel,
    )
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(0)
    width, layers = (768, 12) if is_full_size else (48, 1)
    words = ["<|startoftext|>", "<|endoftext|>"]
    words += [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {word: number for number, word in enumerate(words)}
    text = CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=12,
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        pipeline = StableDiffusionPipeline(
            unet=UNet2DConditionModel(
                sample_size=64 if is_full_size else 8,
                cross_attention_dim=width,
                block_out_channels=(320, 640, 1280, 1280) if is_full_size else (32,) * 4,
            ),
            vae=AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                block_out_channels=(128, 256, 512, 512) if is_full_size else (32,) * 4,
            ),
            text_encoder=CLIPTextModel(text),
            tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
            scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
    pipeline.to(dtype=torch.float16).save_pretrained(folder)
    return folder
