# After `cpu-rooms`, and with --init on its run: a higher-entropy policy, which turns when a wall blocks it.
total_steps: 18432
temperature: 1.5
entropy_coef: 0.04
warmup_updates: 2
lr: 0.004
lr_decay_updates: 24
lr_final_ratio: 0.1
