# What `smoke` adds for dwell.py: a few steps of each stage.
prefill_steps: 16
fit_updates: 1
fit_steps: 2
refresh_steps: 1
world_batch: 4
warmup_updates: 1
rounds: 1
starts: 4
gate_states: 4
