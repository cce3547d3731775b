"""The image encoders whose cosine similarity scores a drawing."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import transformers
from PIL import Image

# Not deferred: these classes import triton, which crashes if it is loaded after OpenGL has started.
from transformers import BitImageProcessor, Dinov2Model

from vldac_lib.linear import freeze_and_enable_cpu_kernels
from vldac_lib.simulators.base import require_extra

DINO_MODEL = "facebook/dinov2-small"

ImageEncoder = Callable[[Image.Image], torch.Tensor]  # returns an embedding of shape [embedding_size]


@cache
def load_image_encoder(metric: str) -> ImageEncoder:
    """Return the encoder of `metric`, "dino" or "dreamsim". All environments of a process share it."""
    if metric == "dreamsim":
        return load_dreamsim_encoder()
    return load_dino_encoder()


def load_dino_encoder() -> ImageEncoder:
    transformers.logging.disable_progress_bar()
    # With resizing, the processor's center crop would remove the image's edges.
    processor = BitImageProcessor.from_pretrained(DINO_MODEL, do_resize=False)
    model = Dinov2Model.from_pretrained(DINO_MODEL)
    freeze_and_enable_cpu_kernels(model)

    @torch.no_grad()
    def encode_image(image: Image.Image) -> torch.Tensor:
        inputs = processor(image, return_tensors="pt")
        return model(**inputs).pooler_output[0]

    return encode_image


def load_dreamsim_encoder() -> ImageEncoder:
    with require_extra('install it with pip install ".[svg,dreamsim]"'):
        from dreamsim import dreamsim
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    cache_directory = cache_home / "vldac" / "dreamsim"
    cache_directory.mkdir(parents=True, exist_ok=True)
    model, preprocess = dreamsim(device="cpu", cache_dir=str(cache_directory))

    @torch.no_grad()
    def encode_image(image: Image.Image) -> torch.Tensor:
        return model.embed(preprocess(image))[0]

    return encode_image
