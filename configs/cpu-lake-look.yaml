# After `cpu-lake`, for imitate.py: the first supervised stage, which trains only on the goal's direction.
taught_tokens: 3
total_steps: 3584
epochs: 2
minibatch_size: 24
lr: 2e-3
lr_decay_updates: 20
