# RL4VLM with VL-DAC's stop-gradient.
method: rl4vlm
kl_coef: 0
warmup_updates: 0
stop_gradient: true
