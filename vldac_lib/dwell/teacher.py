"""The frozen self-supervised encoder whose patch features are the targets of the grounding loss."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import interpolate

from vldac_lib.errors import UsageError, report_load_errors
from vldac_lib.linear import freeze_and_enable_cpu_kernels
from vldac_lib.model import families
from vldac_lib.profiler import Profiler

TEACHER_MODEL_TYPES = ("vjepa2", "dinov2", "dinov2_with_registers")
DEFAULT_IMAGE_SIZE = 224
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


class Teacher:
    """A V-JEPA2 or DINOv2 model.

    Args:
        image_size: Pixels a side of the input. None: the model's crop size, or else DEFAULT_IMAGE_SIZE.

    Attributes:
        row_count: Number of patches a side.
    """

    def __init__(
        self, model_name: str, image_size: int | None, dtype: str, device: str, profiler: Profiler | None = None
    ) -> None:
        device = families.resolve_device(device)
        with report_load_errors("--teacher", model_name):
            model_config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
            if model_config.model_type not in TEACHER_MODEL_TYPES:
                raise UsageError(
                    f"--teacher {model_name} is a {model_config.model_type} model; name a V-JEPA2 or a DINOv2."
                )
            self.model = transformers.AutoModel.from_pretrained(model_name, dtype=dtype, device_map=device).eval()
        freeze_and_enable_cpu_kernels(self.model, profiler)

        self.is_video_model = model_config.model_type == "vjepa2"
        self.feature_size: int = model_config.hidden_size
        self.image_size: int = image_size or getattr(model_config, "crop_size", DEFAULT_IMAGE_SIZE)
        if self.image_size % model_config.patch_size:
            raise UsageError(
                f"--teacher-size is {self.image_size}; it must be a multiple of {model_config.patch_size}."
            )
        self.row_count: int = self.image_size // model_config.patch_size

    def encode_images(self, images: Sequence[np.ndarray]) -> Tensor:
        """Return the patch features, [images, row_count**2, feature_size], without class or register tokens."""
        pixels = torch.cat([self._resize_image(image) for image in images])
        pixels = (pixels - IMAGENET_MEAN) / IMAGENET_STD
        pixels = pixels.to(self.model.device, self.model.dtype)
        if self.is_video_model:
            hidden_states = self.model.get_vision_features(pixels[:, None])  # videos of one frame
        else:
            hidden_states = self.model(pixels).last_hidden_state
        patch_count = self.row_count**2
        return hidden_states[:, -patch_count:]

    def _resize_image(self, image: np.ndarray) -> Tensor:
        """Convert uint8 [height, width, 3] to floats from 0 to 1, [1, 3, image_size, image_size]."""
        pixels = torch.tensor(image).permute(2, 0, 1)[None] / 255
        return interpolate(pixels, self.image_size, mode="bilinear", antialias=True)
