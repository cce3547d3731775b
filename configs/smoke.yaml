# Applied after `cpu`: a smoke test with one warm-up update and two policy updates.
total_steps: 48
num_envs: 4
rollout_steps: 4
minibatch_size: 8
frames: 1
image_size: 64
max_reply_tokens: 8
max_answer_tokens: 8
