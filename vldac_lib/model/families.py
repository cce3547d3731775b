"""What differs between model families: loading, the image size, image features and position ids.

This is not a list of supported models. Each model is checked against its own forward pass at start-up.
"""

import hashlib
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from vldac_lib.errors import UsageError, report_load_errors

BIDIRECTIONAL_IMAGE_MODELS = {"gemma3"}  # all tokens of an image attend to each other
DIGEST_SAMPLE_SIZE = 32  # values of each weight tensor

transformers.logging.disable_progress_bar()


def resolve_device(device: str) -> str:
    """Return the torch device for the `--device` value `device`."""
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device is cuda, but torch finds no CUDA device. Use --device cpu.")
    if device == "cpu" or not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{torch.cuda.current_device()}"


def load_model(model_name: str, dtype: str, device: str, image_size: int | None) -> tuple[Any, Any]:
    """Return the unmodified model in evaluation mode, and its processor, set to `image_size` unless that is None."""
    device = resolve_device(device)
    with report_load_errors("--model", model_name):
        model_config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        is_image_text_model = type(model_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if not is_image_text_model or model_config.is_encoder_decoder:
            raise UsageError(
                f"--model {model_name} is a {model_config.model_type} model; name a decoder-only image-text model."
            )
        processor = transformers.AutoProcessor.from_pretrained(model_name, trust_remote_code=False)
        if not (hasattr(processor, "image_processor") and processor.chat_template):
            raise UsageError(
                f"--model {model_name} has no image processor or no chat template; name an instruction-tuned VLM."
            )
        if image_size:
            _set_image_size(processor, model_config, image_size)
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            model_name, dtype=dtype, device_map=device, trust_remote_code=False
        )
    return model.eval(), processor


def _set_image_size(processor: Any, model_config: Any, image_size: int) -> None:
    """Models with one fixed resolution (Gemma 3, InternVL, LLaVA) keep it."""
    image_processor = processor.image_processor
    if hasattr(image_processor, "max_image_size") and hasattr(model_config, "scale_factor"):
        # SmolVLM gets one square tile per frame. By default even an 80x60 frame is enlarged and split into 13.
        pixels_per_token = model_config.vision_config.patch_size * model_config.scale_factor
        if image_size % pixels_per_token:
            raise UsageError(
                f"--image-size is {image_size}; for this model it must be a multiple of {pixels_per_token}."
            )
        image_processor.do_image_splitting = False
        image_processor.size = image_processor.max_image_size = {"longest_edge": image_size}
        processor.image_seq_len = (image_size // pixels_per_token) ** 2
    elif hasattr(image_processor, "merge_size") and "shortest_edge" in dict(image_processor.size or {}):
        # Qwen and GLM keep the aspect ratio. Both "edges" are bounds on the area, which GLM counts per temporal patch.
        area = image_size**2
        if model_config.model_type.startswith("glm"):
            area *= image_processor.temporal_patch_size
        image_processor.size = {"shortest_edge": area, "longest_edge": area}


def run_processor(processor: Any, texts: list[str], images: Sequence[Sequence[np.ndarray]], **options: Any) -> Any:
    """Return the stock processor's tensors for `texts`, each with its `images`."""
    if any(images):
        options["images"] = [list(text_images) for text_images in images]
        options["input_data_format"] = "channels_last"
        if hasattr(processor.image_processor, "crop_to_patches"):  # InternVL would cut a frame into up to 13 tiles
            options["crop_to_patches"] = False
    return processor(text=texts, add_special_tokens=False, return_tensors="pt", **options)


def compute_image_features(model: Any, inputs: Any) -> Tensor:
    """Return the embeddings of all image tokens of the processor's `inputs`, [image_tokens, depth * hidden_size].

    `depth` is 1, except for models such as Qwen3-VL that add further "deepstack" features after their first layers.
    """
    get_image_features = model.base_model.get_image_features
    parameter_names = inspect.signature(get_image_features).parameters
    outputs = get_image_features(**{name: inputs[name] for name in parameter_names if name in inputs}, return_dict=True)
    levels = [outputs.pooler_output, *(outputs.get("deepstack_features") or ())]
    return torch.cat([_flatten_tokens(level) for level in levels], dim=-1)


def _flatten_tokens(features: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([image_features.flatten(0, -2) for image_features in features])


def has_multimodal_positions(model: Any) -> bool:
    """Return whether positions have three axes (time, row, column), as in Qwen and GLM."""
    return hasattr(model.base_model, "get_rope_index")


def compute_position_ids(model: Any, input_ids: Tensor, image_grids: list[Tensor]) -> Tensor:
    """Return the position ids of one prompt, [axes, tokens]."""
    if not has_multimodal_positions(model):
        return torch.arange(len(input_ids))[None]
    token_types = (input_ids == model.config.image_token_id).int()
    position_ids, _ = model.base_model.get_rope_index(
        input_ids[None],
        mm_token_type_ids=token_types[None],
        image_grid_thw=torch.stack(image_grids) if image_grids else None,
    )
    return position_ids[:, 0]


def compute_model_digest(model: Any) -> str:
    """Return a fingerprint of the base weights, which does not depend on adapters, dtype, device or location."""
    samples = set()
    for name, weight in model.named_parameters():
        if "lora_" not in name and weight.ndim > 0:
            last_row = weight.detach()[(-1,) * (weight.ndim - 1)]
            samples.add(tuple(last_row[:DIGEST_SAMPLE_SIZE].to(torch.bfloat16).tolist()))
    return hashlib.blake2b(repr(sorted(samples)).encode(), digest_size=16).hexdigest()
