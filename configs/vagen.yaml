# VAGEN's Full method at the paper's scale. vagen.py applies it wherever `cpu` is not the machine's preset.
env: sokoban
several_moves: true
model: Qwen/Qwen2.5-VL-3B-Instruct
format: world-modelling
reply: thoughts
context: dialogue
max_reply_tokens: 200
temperature: 0.7
invalid_penalty: 0
judge_model: Qwen/Qwen3-4B-Instruct-2507

total_steps: 100000
num_envs: 128
rollout_steps: 1
minibatch_size: 96
epochs: 1
gamma: 0.95
gae_lambda: 1
clip: 0.2
kl_coef: 0.001
entropy_coef: 0.001
lr: 1e-5
value_lr: 1e-4
lr_final_ratio: 1
