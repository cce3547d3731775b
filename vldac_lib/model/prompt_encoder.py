"""Prompts to tokens and image features. The vision tower is frozen, so each distinct frame is encoded once."""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vldac_lib.model import families
from vldac_lib.model.chat_template import ChatTemplate
from vldac_lib.prompts import Prompt
from vldac_lib.runtime import Runtime

MAX_CACHE_BYTES = 2**30
PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**21}


@dataclass(frozen=True)
class ImageFeatures:
    """One encoded frame. The field names are checkpoint keys."""

    text: str  # what the processor expands the frame's placeholder to
    features: Tensor  # [image_tokens, depth * hidden_size]; see `compute_image_features`
    grid: Tensor | None  # patch counts in time, height and width, if positions depend on them


@dataclass(frozen=True)
class EncodedPrompt:
    """The fallback backend leaves out the last two fields, because the model computes them itself."""

    source: Prompt
    input_ids: Tensor  # [tokens]
    position_ids: Tensor | None = None  # [axes, tokens]
    images: tuple[ImageFeatures, ...] = ()  # each is shared by all prompts that show it

    def __len__(self) -> int:
        return len(self.input_ids)


def hash_image(image: np.ndarray) -> str:
    return f"{image.shape}{hashlib.blake2b(image.tobytes(), digest_size=16).hexdigest()}"


class PromptEncoder:
    def __init__(self, model: Any, chat_template: ChatTemplate, image_size: int, runtime: Runtime) -> None:
        self.model = model
        self.chat_template = chat_template
        self.runtime = runtime
        fixed_image_size = dict(chat_template.processor.image_processor.size or {}).get("height")
        self.images_per_batch = max(1, PIXELS_PER_BATCH[model.device.type] // (fixed_image_size or image_size) ** 2)
        self.encoded_image_count = 0
        self._cache: OrderedDict[str, ImageFeatures] = OrderedDict()  # by hash, least recently used first
        self._tokenize_message = lru_cache(1024)(self._tokenize_message_uncached)

    @cached_property
    def _placeholder(self) -> str:
        return self.chat_template.find_image_placeholder()

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[EncodedPrompt]:
        images_by_hash: dict[str, np.ndarray] = {}
        hashes_by_prompt = []
        for prompt in prompts:
            hashes = [hash_image(image) for image in prompt.all_images]
            hashes_by_prompt.append(hashes)
            images_by_hash.update(zip(hashes, prompt.all_images, strict=True))
        self._update_cache(images_by_hash)
        return [
            self._encode_prompt(prompt, [self._cache[image_hash] for image_hash in hashes])
            for prompt, hashes in zip(prompts, hashes_by_prompt, strict=True)
        ]

    @torch.no_grad()
    def encode_images(self, images: Sequence[np.ndarray]) -> list[ImageFeatures]:
        """Run the vision tower and the projector on one batch of `images`, without the cache."""
        with self.runtime.profiler.measure("vision"):
            texts = [self._placeholder] * len(images)
            processor = self.chat_template.processor
            inputs = families.run_processor(processor, texts, [[image] for image in images], padding=True)
            input_ids = inputs["input_ids"]
            attention_mask = inputs["attention_mask"].bool()
            grids = inputs.get("image_grid_thw", [None] * len(images))
            features = families.compute_image_features(self.model, inputs.to(self.model.device, self.model.dtype))
            token_counts = (input_ids == self.model.config.image_token_id).sum(1).tolist()

            encoded_images = []
            for index, image_features in enumerate(features.split(token_counts)):
                token_ids = input_ids[index][attention_mask[index]]
                text = self.chat_template.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
                encoded_images.append(ImageFeatures(text, image_features.clone(), grids[index]))
        self.encoded_image_count += len(images)
        return encoded_images

    def retain_images(self, prompts: Iterable[Prompt]) -> None:
        """Evict every cached frame that none of `prompts` shows."""
        retained_hashes = {hash_image(image) for prompt in prompts for image in prompt.images}
        for image_hash in self._cache.keys() - retained_hashes:
            del self._cache[image_hash]

    @contextmanager
    def use_temporary_cache(self) -> Iterator[None]:
        """Keep the frames of the block out of the cache and the count, so that it does not affect later results."""
        saved_cache = self._cache
        saved_image_count = self.encoded_image_count
        self._cache = OrderedDict()
        try:
            yield
        finally:
            self._cache = saved_cache
            self.encoded_image_count = saved_image_count

    def _update_cache(self, images_by_hash: dict[str, np.ndarray]) -> None:
        """Add these images, and evict the least recently used others beyond MAX_CACHE_BYTES."""
        new_hashes = [image_hash for image_hash in images_by_hash if image_hash not in self._cache]
        for start in range(0, len(new_hashes), self.images_per_batch):
            hashes = new_hashes[start : start + self.images_per_batch]
            encoded_images = self.encode_images([images_by_hash[image_hash] for image_hash in hashes])
            self._cache.update(zip(hashes, encoded_images, strict=True))
        for image_hash in images_by_hash:
            self._cache.move_to_end(image_hash)
        entry_bytes = max((self._cache[image_hash].features.nbytes for image_hash in images_by_hash), default=1)
        while len(self._cache) > max(MAX_CACHE_BYTES // entry_bytes, len(images_by_hash)):
            self._cache.popitem(last=False)

    def _encode_prompt(self, prompt: Prompt, images: list[ImageFeatures]) -> EncodedPrompt:
        image_texts = (image.text for image in images)
        pieces = []
        for message in prompt.get_messages():
            message_image_texts = tuple(itertools.islice(image_texts, len(message.images)))
            follows_reply = message.previous_completion_ids is not None
            pieces.append(torch.tensor(self.chat_template.get_preceding_ids(message), dtype=torch.long))
            pieces.append(self._tokenize_message(message.instruction, message_image_texts, message.text, follows_reply))
        input_ids = torch.cat(pieces)
        grids = [image.grid for image in images if image.grid is not None]
        position_ids = families.compute_position_ids(self.model, input_ids, grids)
        return EncodedPrompt(prompt, input_ids, position_ids, tuple(images))

    def _tokenize_message_uncached(
        self, instruction: str, image_texts: tuple[str, ...], text: str, follows_reply: bool
    ) -> Tensor:
        # Placeholders are expanded as text, not as ids, because the newlines around Gemma's merge with adjacent ones.
        rendered = self.chat_template.render_message(instruction, len(image_texts), text, follows_reply)
        expanded, *later_pieces = rendered.split(self._placeholder)
        for image_text, piece in zip(image_texts, later_pieces, strict=True):
            expanded += image_text + piece
        return torch.tensor(self.chat_template.encode(expanded))

    def state_dict(self) -> list[dict[str, Any]]:
        """Return each rank's cache. Features depend on their batch in the last bit, so an exact resume needs them."""
        entries = {}
        for image_hash, image in self._cache.items():
            entries[image_hash] = {"text": image.text, "features": image.features.cpu(), "grid": image.grid}
        return self.runtime.process_group.all_gather(entries)

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self._cache.clear()
        process_group = self.runtime.process_group
        if len(state) != process_group.world_size:
            return
        for image_hash, entry in state[process_group.rank].items():
            features = entry["features"].to(self.model.device)
            self._cache[image_hash] = ImageFeatures(entry["text"], features, entry["grid"])
