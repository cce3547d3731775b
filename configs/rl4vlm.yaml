# RL4VLM has none of VL-DAC's three stabilizers: KL penalty, value warm-up and stop-gradient.
method: rl4vlm
kl_coef: 0
warmup_updates: 0
