# Dwell on one layer of SmolVLM-256M. dwell.py applies it after `cpu` and `dwell`; docs/dwell.md gives the reasons.
model: HuggingFaceTB/SmolVLM-256M-Instruct
layers: [8]
grid: 2
image_size: 128
teacher: facebook/dinov2-small
teacher_size: 56

total_steps: 26000
prefill_steps: 10000
num_envs: 32
rollout_steps: 16

fit_updates: 24
fit_steps: 50
refresh_steps: 10
world_batch: 32
window: 1
world_lr: 2e-3
refresh_lr: 5e-4
grounding_coef: 0.01
outcome_coef: 0.003
sigreg_coef: 0.002
variance_coef: 0.0002
directions: 64

warmup_updates: 1
rounds: 10
starts: 64
epochs: 1
gamma: 0.9
gae_lambda: 0.9
clip: 0.2
entropy_coef: 0.03
lr: 1e-3
value_lr: 1e-3
lr_decay_updates: 36
lr_final_ratio: 0.2
max_grad_norm: 1
gate_states: 64
check_every: 2
