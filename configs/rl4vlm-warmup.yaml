# RL4VLM with VL-DAC's value warm-up.
method: rl4vlm
kl_coef: 0
