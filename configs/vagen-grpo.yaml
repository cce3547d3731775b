# A row of VAGEN's Table 2: Base, with groups of episodes instead of the value head.
estimator: grpo
judge: none
warmup_updates: 0
