# After `cpu-lake`, for vagen.py with --init on the supervised start.
total_steps: 4608
num_envs: 128
minibatch_size: 48
lr: 4e-4
lr_decay_updates: 18
value_clip: 10
belief_reward: 8
bonus_per_turn: true
gamma: 0.3
