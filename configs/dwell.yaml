# Dwell at the paper's scale, on its grids. dwell.py applies it on every machine.
env: frozenlake
model: Qwen/Qwen2.5-VL-3B-Instruct
temperature: 1
lora_rank: 32
lora_alpha: 64
lora_modules: all

total_steps: 80000
num_envs: 8
rollout_steps: 1
warmup_updates: 20
minibatch_size: 64
epochs: 2
gamma: 0.99
gae_lambda: 0.95
clip: 0.1
value_coef: 0.5
entropy_coef: 0.005
lr: 2e-6
value_lr: 3e-5
lr_final_ratio: 1
max_grad_norm: 0.5
