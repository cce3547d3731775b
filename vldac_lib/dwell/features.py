"""The world model's inputs and targets: a visual token and a teacher feature for each slot of a frame.

The vision tower and the teacher are frozen, so each distinct frame, or each distinct tile, is encoded once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from vldac_lib.dwell.teacher import Teacher
from vldac_lib.envs import StepResult
from vldac_lib.errors import UsageError
from vldac_lib.model.prompt_encoder import ImageFeatures, PromptEncoder, hash_image

BLANK_IMAGE = np.zeros((64, 64, 3), np.uint8)  # the frame of an observation that has only text


class EncodedObservation(NamedTuple):
    """All that Dwell uses of an observation."""

    feature_indices: list[int]  # into `FeatureCache.features`: of the frame, or of its tiles in row-major order
    task: str
    text: str


def resample_tokens(tokens: Tensor, row_count: int, output_size: int) -> Tensor:
    """Pool or interpolate an image's tokens from [row_count * columns, size] to [output_size**2, size], row-major."""
    feature_map = tokens.T.unflatten(1, (row_count, -1))[None].float()
    if min(feature_map.shape[2:]) >= output_size:
        feature_map = adaptive_avg_pool2d(feature_map, output_size)
    else:
        feature_map = interpolate(feature_map, output_size, mode="bilinear")
    return feature_map[0].flatten(1).T


class FeatureCache:
    """The features of every distinct tile so far. Without `use_tiles`, a frame is a single tile.

    Attributes:
        features: One CPU tensor per tile, [slots of a tile, hidden_size + the teacher's feature_size].
        hashes: The hash of each tile, in the same order.
    """

    def __init__(self, prompt_encoder: PromptEncoder, teacher: Teacher | None, grid_size: int, use_tiles: bool) -> None:
        self.prompt_encoder = prompt_encoder
        self.teacher = teacher
        self.hidden_size: int = prompt_encoder.model.get_input_embeddings().embedding_dim
        self._tiles_per_side = grid_size if use_tiles else 1
        self._slots_per_tile_side = 1 if use_tiles else grid_size
        self.features: list[Tensor] = []
        self.hashes: list[str] = []
        self._index_by_hash: dict[str, int] = {}

    @property
    def byte_count(self) -> int:
        return len(self.features) * self.features[0].nbytes if self.features else 0

    def encode_observations(self, observations: Sequence[StepResult]) -> list[EncodedObservation]:
        """Encode the tiles of `observations` that are not in the cache, and add them to it."""
        hashes_by_observation = []
        new_tiles: dict[str, np.ndarray] = {}
        for observation in observations:
            tiles = self._split_image(BLANK_IMAGE if observation.image is None else observation.image)
            hashes = [hash_image(tile) for tile in tiles]
            hashes_by_observation.append(hashes)
            for tile_hash, tile in zip(hashes, tiles, strict=True):
                if tile_hash not in self._index_by_hash:
                    new_tiles[tile_hash] = tile

        new_hashes = list(new_tiles)
        batch_size = self.prompt_encoder.images_per_batch
        for start in range(0, len(new_hashes), batch_size):
            hashes = new_hashes[start : start + batch_size]
            self.add_features(hashes, self._encode_tiles([new_tiles[tile_hash] for tile_hash in hashes]))

        encoded_observations = []
        for observation, hashes in zip(observations, hashes_by_observation, strict=True):
            feature_indices = [self._index_by_hash[tile_hash] for tile_hash in hashes]
            encoded_observations.append(EncodedObservation(feature_indices, observation.task, observation.text))
        return encoded_observations

    def get_features(self, observations: Sequence[EncodedObservation]) -> Tensor:
        """Return float32 features on the model's device, [observations, slots, hidden_size + teacher's size]."""
        indices = [index for observation in observations for index in observation.feature_indices]
        features = torch.cat([self.features[index] for index in indices])
        features = features.to(self.prompt_encoder.model.device).float()
        return features.unflatten(0, (len(observations), -1))

    def add_features(self, hashes: Sequence[str], features: Sequence[Tensor]) -> None:
        for tile_hash, tile_features in zip(hashes, features, strict=True):
            self._index_by_hash[tile_hash] = len(self.features)
            self.hashes.append(tile_hash)
            self.features.append(tile_features)

    def make_empty_copy(self) -> "FeatureCache":
        """Return a cache for acting, which needs no teacher."""
        grid_size = self._tiles_per_side * self._slots_per_tile_side
        return FeatureCache(self.prompt_encoder, None, grid_size, use_tiles=self._tiles_per_side > 1)

    def clear(self) -> None:
        """Remove all features, which invalidates every earlier `EncodedObservation`."""
        self.features.clear()
        self.hashes.clear()
        self._index_by_hash.clear()

    def _split_image(self, image: np.ndarray) -> list[np.ndarray]:
        if min(image.shape[:2]) < self._tiles_per_side:
            raise UsageError(
                f"a frame of {image.shape[:2]} pixels is too small for --tiles with --grid {self._tiles_per_side}; "
                "lower --grid."
            )
        tiles = []
        for row in np.array_split(image, self._tiles_per_side, axis=0):
            tiles += np.array_split(row, self._tiles_per_side, axis=1)
        return tiles

    @torch.no_grad()
    def _encode_tiles(self, tiles: list[np.ndarray]) -> list[Tensor]:
        with self.prompt_encoder.runtime.profiler.measure("vision"):
            features = [self._resample_image(image) for image in self.prompt_encoder.encode_images(tiles)]
            if self.teacher:
                for index, patches in enumerate(self.teacher.encode_images(tiles)):
                    teacher_features = resample_tokens(patches, self.teacher.row_count, self._slots_per_tile_side)
                    features[index] = torch.cat([features[index], teacher_features], dim=1)
            dtype = self.prompt_encoder.model.dtype
            return [tile_features.to("cpu", dtype).contiguous() for tile_features in features]

    def _resample_image(self, image: ImageFeatures) -> Tensor:
        """Return one visual token per slot of a tile, [slots of a tile, hidden_size]."""
        token_count = len(image.features)
        aspect_ratio = 1.0 if image.grid is None else float(image.grid[1] / image.grid[2])  # height over width
        row_count = round(math.sqrt(token_count * aspect_ratio))
        if image.grid is None and row_count**2 != token_count:
            raise UsageError(
                f"--model {self.prompt_encoder.model.name_or_path} gives a frame {token_count} tokens, which form no "
                "grid; name another model for Dwell."
            )
        tokens = image.features[:, : self.hidden_size]  # without any deepstack features
        return resample_tokens(tokens, row_count, self._slots_per_tile_side)
