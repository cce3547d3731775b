# On top of `cpu`: SmolVLM-256M on VAGEN's FrozenLake, for imitate.py and then vagen.py. docs/vagen.md gives the reasons.
env: frozenlake
several_moves: true
image_size: 128
format: world-modelling
reply: thoughts
max_reply_tokens: 72
temperature: 1

lora_modules: all
lora_layers: [22, 23, 24, 25, 26, 27, 28, 29]
lora_rank: 64
lora_alpha: 64
whitened_modules: v_proj
whitened_gain: 10
