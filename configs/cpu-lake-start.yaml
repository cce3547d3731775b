# After `cpu-lake`, for imitate.py with --init on the first stage: the second stage, which trains on whole replies.
total_steps: 1536
minibatch_size: 12
lr: 1e-3
lr_decay_updates: 6
