# A 256M model that learns an image task on two cores. docs/algorithm.md gives the reasons.
model: HuggingFaceTB/SmolVLM-256M-Instruct
dtype: float32
miniworld_task: onerooms6fast
small_worlds: true
workers: 2  # one per core would exceed 4 GB of memory on a large machine, and the model is the bottleneck

reply: action
max_reply_tokens: 32
temperature: 0.5

value_widths: [128]
standardise_features: true

rollout_steps: 8
minibatch_size: 32
epochs: 1
gamma: 0.95
gae_lambda: 0.85
advantage_eps: 0.05
clip: 0.2
kl_coef: 0.02
entropy_coef: 0.01
warmup_updates: 1
lr: 2e-4
value_lr: 1e-3
min_lr_decay_steps: 9216
lr_final_ratio: 0.2
micro_batch_tokens: 1024
