# VAGEN's Full method on top of `cpu`, where vagen.py applies it. docs/vagen.md gives the reasons.
env: sokoban
several_moves: true
format: world-modelling
reply: thoughts
max_reply_tokens: 72
invalid_penalty: 0

num_envs: 64
rollout_steps: 1
gae_lambda: 1
kl_coef: 0.001
entropy_coef: 0.001
