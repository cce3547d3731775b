"""Random models of the real architectures, with the real processor classes and each family's kind of chat template.

`FAMILIES[family](head_size)` returns a processor and a model config, and `save_model` writes them as a checkpoint.
"""

import re
from functools import partial

import safetensors.torch
import tokenizers
import torch
import transformers

# The tokenizers' training text. It is a fixed copy of the format instructions, since any edit changes every model.
JSON_INSTRUCTION = (
    'Reply with this JSON and nothing else: {"thoughts": "what you see and what to do next", "action": "one action"}'
)
TAG_INSTRUCTION = "Reply in this form and nothing else: {}<answer>your action</answer>"
PERCEPTION = "<perception>where each thing is, relative to you</perception>"
REASONING = "<reasoning>what to do next</reasoning>"
PREDICTION = "<prediction>where each thing will be after that, relative to you</prediction>"
CORPUS = 4 * [
    "Reply with one action.",
    JSON_INSTRUCTION,
    JSON_INSTRUCTION,
    TAG_INSTRUCTION.format(""),
    TAG_INSTRUCTION.format(REASONING),
    TAG_INSTRUCTION.format(PERCEPTION + REASONING),
    TAG_INSTRUCTION.format(REASONING + PREDICTION),
    TAG_INSTRUCTION.format(PERCEPTION + REASONING + PREDICTION),
    "Task: Walk to the red box. Actions: left, right, forward, back, go north.",
    'a.", "b',
]

VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
IMAGE_SIZE = {"height": 32, "width": 32}
EMPTY_THINKING_BLOCK = "<think>\n\n</think>\n\n"


# Configs, chat templates and tokenizers


def make_text_config(tokenizer, head_size, **overrides):
    return {
        "vocab_size": len(tokenizer) + 5,  # real embeddings are padded too
        "hidden_size": 4 * head_size,
        "intermediate_size": 8 * head_size,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15 * (8 / head_size) ** 0.5,
        "attention_dropout": 0.5,  # a model left in training mode would fail every comparison
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        **overrides,
    }


def make_mrope_parameters(head_size):
    sections = [head_size // 4, head_size // 8, head_size // 8]
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}


def make_merger_vision_config(head_size, **overrides):
    """Return the config of a vision tower that projects to the decoder's width itself, as Qwen's and GLM's do."""
    return {"hidden_size": 2 * head_size, "intermediate_size": 32, "out_hidden_size": 4 * head_size, **overrides}


def make_chat_template(role_header, image_text, end_of_turn, generation_prompt, start_text="", reply_prefix=""):
    """Return a Jinja chat template.

    Args:
        role_header: A Jinja expression of the message `m`.
        generation_prompt: A Jinja expression.
        reply_prefix: The text before each finished reply.
    """
    content = "{% if c.type == 'image' %}{{ '" + image_text + "' }}{% else %}{{ c.text }}{% endif %}"
    parts = [
        start_text,
        "{% for m in messages %}",
        "{{ " + role_header + " }}",
        "{{ '" + reply_prefix + "' if m.role == 'assistant' }}",
        "{% for c in m.content %}" + content + "{% endfor %}",
        "{{ '" + end_of_turn + "' }}",
        "{% endfor %}",
        "{{ (" + generation_prompt + ") if add_generation_prompt }}",
    ]
    return "".join(parts)


def make_chatml_template(image_text, thinking_expression="''", reply_prefix=""):
    return make_chat_template(
        role_header="'<|im_start|>' + m.role + '\n'",
        image_text=image_text,
        end_of_turn="<|im_end|>\n",
        generation_prompt=f"'<|im_start|>assistant\n' + ({thinking_expression})",
        reply_prefix=reply_prefix,
    )


def make_byte_tokenizer(special_tokens, vocab_size=300, **options):
    """`special_tokens` take the ids from 0, and the first is the end-of-sequence token."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(CORPUS, vocab_size=vocab_size, special_tokens=special_tokens, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=special_tokens[0], **options)


def make_sentencepiece_tokenizer(special_tokens, **options):
    """Like `make_byte_tokenizer`, but it prepends a beginning-of-sequence token and a space to any text."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    printable_ascii = [chr(code) for code in range(32, 127)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=[*special_tokens, "<s>", "<unk>"],
        initial_alphabet=[*printable_ascii, "\n", "é", "\u200b"],
        show_progress=False,
    )
    bpe.train_from_iterator(CORPUS, trainer)
    bos_token_id = len(special_tokens)
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos_token_id)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=special_tokens[0], bos_token="<s>", **options
    )


# Families. Each function returns a processor and a model config.


def make_smolvlm(head_size, version=1):
    """Its padding token is its stop token."""
    special_tokens = ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    tokenizer = make_byte_tokenizer(special_tokens, vocab_size=340, pad_token="<end_of_utterance>")
    chat_template = make_chat_template("m.role + ': '", "<image>", "<end_of_utterance>\n", "'assistant:'")
    if version == 1:
        config_class = transformers.Idefics3Config
        image_processor = transformers.Idefics3ImageProcessor()
        processor = transformers.Idefics3Processor(image_processor, tokenizer, chat_template=chat_template)
    else:
        config_class = transformers.SmolVLMConfig
        image_processor = transformers.SmolVLMImageProcessor()
        video_processor = transformers.SmolVLMVideoProcessor()
        processor = transformers.SmolVLMProcessor(
            image_processor, tokenizer, video_processor, chat_template=chat_template
        )
    config = config_class(
        vision_config=VISION_CONFIG | {"image_size": 64, "num_hidden_layers": 1},
        text_config=make_text_config(tokenizer, head_size, model_type="llama"),
        image_token_id=1,
        pad_token_id=0,
        scale_factor=2,
    )
    return processor, config


def make_qwen(version, head, vision, chat=None, patch=4, size=300, **text):
    """
    Args:
        version: The prefix of the class names in transformers, such as "Qwen2VL".
        head: The size of an attention head.
        vision: Overrides of the vision config.
        chat: For a thinking model, the `thinking_expression` and `reply_prefix` of `make_chatml_template`.
        patch: The patch size in pixels.
        size: The tokenizer's vocabulary size.
        text: Overrides of the text config.
    """
    token_names = ["im_end", "image_pad", "video_pad", "vision_start", "vision_end", "im_start", "endoftext"]
    tokenizer = make_byte_tokenizer([f"<|{name}|>" for name in token_names], size, pad_token="<|endoftext|>")
    image_text = "<|vision_start|><|image_pad|><|vision_end|>"
    if chat:
        tokenizer.add_tokens(["<think>", "</think>"])
        chat_template = make_chatml_template(image_text, *chat)
    else:
        chat_template = make_chatml_template(image_text)

    rope_parameters = make_mrope_parameters(head)
    if version.startswith("Qwen3"):
        rope_parameters |= {"mrope_interleaved": True, "partial_rotary_factor": 1.0}
        processor_class = transformers.Qwen3VLProcessor
        video_processor = transformers.Qwen3VLVideoProcessor()
    else:
        processor_class = getattr(transformers, f"{version}Processor")
        video_processor = transformers.Qwen2VLVideoProcessor(patch_size=patch)
    image_processor = transformers.Qwen2VLImageProcessor(patch_size=patch)
    processor = processor_class(image_processor, tokenizer, video_processor, chat_template=chat_template)

    config_class = getattr(transformers, f"{version}Config")
    config = config_class(
        vision_config={"depth": 2, "num_heads": 2, "patch_size": patch} | vision,
        text_config=make_text_config(tokenizer, head, rope_parameters=rope_parameters, **text),
        image_token_id=1,
        video_token_id=2,
        vision_start_token_id=3,
        vision_end_token_id=4,
    )
    return processor, config


def make_qwen2_vl(head_size):
    return make_qwen("Qwen2VL", head_size, {"depth": 1, "embed_dim": 2 * head_size, "hidden_size": 4 * head_size})


def make_qwen2_5_vl(head_size):
    vision_config = make_merger_vision_config(head_size, window_size=16, fullatt_block_indexes=[1])
    return make_qwen("Qwen2_5_VL", head_size, vision_config)


def make_qwen3_vl(head_size):
    """It has the template of the Thinking models, which always opens a thinking block."""
    vision_config = make_merger_vision_config(
        head_size, deepstack_visual_indexes=[0, 1], num_position_embeddings=16, initializer_range=0.3
    )
    return make_qwen("Qwen3VL", head_size, vision_config, ("'<think>\n'", EMPTY_THINKING_BLOCK), head_dim=head_size)


def make_qwen3_5(head_size):
    thinking_expression = f"'{EMPTY_THINKING_BLOCK}' if enable_thinking is false else '<think>\n'"
    linear_head_size = head_size**2 // 8  # vLLM's kernel requires 128, which a head_size of 32 gives
    return make_qwen(
        "Qwen3_5",
        head_size,
        make_merger_vision_config(head_size, num_position_embeddings=16),
        (thinking_expression, EMPTY_THINKING_BLOCK),
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        head_dim=head_size,
        linear_key_head_dim=linear_head_size,
        linear_value_head_dim=linear_head_size,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    )


def make_glm(head_size):
    """It has no end-of-turn token: the header of the next message ends a reply."""
    special_tokens = [
        "<|endoftext|>",
        "<|image|>",
        "<|video|>",
        "<|begin_of_image|>",
        "<|end_of_image|>",
        "<|begin_of_video|>",
        "<|end_of_video|>",
        "<|user|>",
        "<|assistant|>",
        "[gMASK]",
        "<sop>",
    ]
    tokenizer = make_byte_tokenizer(special_tokens, pad_token="<|endoftext|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    chat_template = make_chat_template(
        role_header="'<|' + m.role + '|>\n'",
        image_text="<|begin_of_image|><|image|><|end_of_image|>",
        end_of_turn="",
        generation_prompt="'<|assistant|>\n' + ('<think></think>\n' if enable_thinking is false else '')",
        start_text="[gMASK]<sop>",
        reply_prefix="<think></think>\n",
    )
    image_processor = transformers.Glm46VImageProcessor(patch_size=4)
    video_processor = transformers.Glm46VVideoProcessor()
    processor = transformers.Glm46VProcessor(image_processor, tokenizer, video_processor, chat_template)
    rope_parameters = make_mrope_parameters(head_size) | {"partial_rotary_factor": 1.0}
    config = transformers.Glm4vConfig(
        vision_config=make_merger_vision_config(
            head_size, depth=1, num_heads=2, image_size=32, patch_size=4, initializer_range=0.3
        ),
        text_config=make_text_config(tokenizer, head_size, rope_parameters=rope_parameters),
        image_token_id=1,
        video_token_id=2,
        image_start_token_id=3,
        image_end_token_id=4,
        video_start_token_id=5,
        video_end_token_id=6,
    )
    return processor, config


def make_internvl(head_size):
    media_tokens = {
        "context_image_token": "<IMG_CONTEXT>",
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "video_token": "<video>",
    }
    special_tokens = ["<|im_end|>", *media_tokens.values(), "<|im_start|>", "<|endoftext|>"]
    tokenizer = make_byte_tokenizer(special_tokens, pad_token="<|endoftext|>", extra_special_tokens=media_tokens)
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=IMAGE_SIZE),
        tokenizer,
        transformers.InternVLVideoProcessor(size=IMAGE_SIZE),
        image_seq_length=4,
        chat_template=make_chatml_template("<IMG_CONTEXT>\n"),
    )
    config = transformers.InternVLConfig(
        vision_config=dict(VISION_CONFIG),
        text_config=make_text_config(tokenizer, head_size, model_type="qwen3", head_dim=head_size),
        image_token_id=1,
        image_seq_length=4,
    )
    return processor, config


def make_gemma3(head_size):
    """Its sliding window is shorter than the prompts. Runs of newlines are added tokens, as in the real tokenizer."""
    media_tokens = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    special_tokens = ["<eos>", *media_tokens.values(), "<start_of_turn>", "<end_of_turn>", "<pad>", "<bos>"]
    tokenizer = make_byte_tokenizer(
        special_tokens, pad_token="<pad>", bos_token="<bos>", extra_special_tokens=media_tokens
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 6)])
    chat_template = make_chat_template(
        role_header="'<start_of_turn>' + m.role.replace('assistant', 'model') + '\n'",
        image_text="<start_of_image>",
        end_of_turn="<end_of_turn>\n",
        generation_prompt="'<start_of_turn>model\n'",
        start_text="<bos>",
    )
    image_processor = transformers.Gemma3ImageProcessor(size=IMAGE_SIZE)
    processor = transformers.Gemma3Processor(image_processor, tokenizer, chat_template, image_seq_length=4)
    text_config = make_text_config(
        tokenizer,
        head_size,
        head_dim=head_size,
        query_pre_attn_scalar=head_size + 4,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        sliding_window=10,
    )
    config = transformers.Gemma3Config(
        vision_config=VISION_CONFIG | {"hidden_size": 2 * head_size, "vision_use_head": False},
        text_config=text_config,
        mm_tokens_per_image=4,
        image_token_index=1,
        boi_token_index=2,
        eoi_token_index=3,
    )
    return processor, config


def make_llava(head_size, tiled=False):
    """Its template puts the images first, and has neither a start nor an end token. `tiled` selects LLaVA-NeXT."""
    tokenizer = make_sentencepiece_tokenizer(["</s>", "<image>", "<pad>"], pad_token="<pad>")
    chat_template = (
        "{% for m in messages %}"
        "{{ m.role.upper() + ': ' }}"
        "{% for c in m.content if c.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
        "{% for c in m.content if c.type == 'text' %}{{ c.text + ' ' }}{% endfor %}"
        "{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    if tiled:
        image_processor_class = transformers.LlavaNextImageProcessor
        processor_class = transformers.LlavaNextProcessor
        config_class = transformers.LlavaNextConfig
        tile_options = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    else:
        image_processor_class = transformers.CLIPImageProcessor
        processor_class = transformers.LlavaProcessor
        config_class = transformers.LlavaConfig
        tile_options = {}
    processor = processor_class(
        image_processor_class(size={"shortest_edge": 32}, crop_size=IMAGE_SIZE, **tile_options),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        chat_template=chat_template,
        num_additional_image_tokens=1,
    )
    config = config_class(
        vision_config=VISION_CONFIG | {"model_type": "clip_vision_model"},
        text_config=make_text_config(tokenizer, head_size, model_type="llama"),
        image_token_index=1,
        **tile_options,
    )
    return processor, config


def make_lfm2_vl(head_size):
    """The packed backend does not support its convolution layers, so it runs on the fallback backend."""
    special_tokens = ["<|im_end|>", "<image>", "<|image_start|>", "<|image_end|>", "<|im_start|>", "<|pad|>"]
    tokenizer = make_byte_tokenizer(special_tokens, pad_token="<|pad|>")
    image_processor = transformers.Lfm2VlImageProcessor(
        do_image_splitting=False,
        min_tiles=1,
        max_tiles=1,
        tile_size=32,
        encoder_patch_size=4,
        min_image_tokens=4,
        max_image_tokens=16,
    )
    processor = transformers.Lfm2VlProcessor(image_processor, tokenizer, make_chatml_template("<image>"))
    text_config = make_text_config(
        tokenizer,
        head_size,
        model_type="lfm2",
        layer_types=["conv", "full_attention", "conv"],
        block_auto_adjust_ff_dim=False,
    )
    config = transformers.Lfm2VlConfig(
        vision_config=VISION_CONFIG | {"model_type": "siglip2_vision_model", "patch_size": 4, "num_patches": 16},
        text_config=text_config,
        image_token_id=1,
        projector_hidden_size=32,
    )
    return processor, config


FAMILIES = {
    "smolvlm": make_smolvlm,
    "smolvlm2": partial(make_smolvlm, version=2),
    "qwen2_vl": make_qwen2_vl,
    "qwen2_5_vl": make_qwen2_5_vl,
    "qwen3_vl": make_qwen3_vl,
    "qwen3_5": make_qwen3_5,
    "internvl": make_internvl,
    "glm": make_glm,
    "gemma3": make_gemma3,
    "llava": make_llava,
    # The documentation does not list these two.
    "llava_next": partial(make_llava, tiled=True),
    "lfm2_vl": make_lfm2_vl,
}


def save_model(directory, processor, config, **options):
    """Write a model with seeded random weights to `directory`, and return its name for `--model`."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, **options)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma initializes it to zero, which would make all images equal
            torch.nn.init.normal_(weight, std=0.2)
    stop_token_ids = list(dict.fromkeys([processor.tokenizer.eos_token_id, processor.tokenizer.pad_token_id]))
    # Real checkpoints have greedy defaults like these, which the sampler must ignore.
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=1, repetition_penalty=1.5, eos_token_id=stop_token_ids
    )
    model.save_pretrained(directory)
    if config.model_type == "gemma3":
        rename_gemma_weights(directory / "model.safetensors")
    processor.save_pretrained(directory)
    return str(directory)


def rename_gemma_weights(path):
    """Give the vision tower the keys of the published checkpoints, which are the only ones that vLLM reads."""
    renamed_weights = {}
    for key, weight in safetensors.torch.load_file(path).items():
        published_key = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", key)
        renamed_weights[published_key] = weight.clone()
    safetensors.torch.save_file(renamed_weights, path, {"format": "pt"})
