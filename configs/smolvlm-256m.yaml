# LoRA settings tuned for SmolVLM-256M, applied after `cpu` for that model only. docs/algorithm.md gives the reasons.
lora_modules: v_proj
lora_layers: [11, 16, 17]
lora_init: whitened
lora_rank: 32
lora_alpha: 32
lr: 0.04
