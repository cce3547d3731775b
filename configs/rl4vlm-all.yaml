# RL4VLM with all three of VL-DAC's stabilizers, so that only the step-level ratio differs.
method: rl4vlm
stop_gradient: true
