"""The policy and its parts: base model, LoRA, prompt encoding and the backends that run the decoder."""
