# RL4VLM with VL-DAC's KL penalty.
method: rl4vlm
warmup_updates: 0
