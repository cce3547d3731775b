# Applied after `cpu`: one policy for the paper's OneRoom and Hallway. docs/algorithm.md gives the reasons.
env: miniworld-oneroom-coarse,miniworld-hallway-coarse
total_steps: 107520
lora_rank: 96
lora_alpha: 96
temperature: 0.75
rollout_steps: 24
minibatch_size: 64
gae_lambda: 0.92
kl_coef: 0
entropy_coef: 0.005
lr: 0.013
value_lr: 5e-4
lr_decay_updates: 85
lr_final_ratio: 0.05
