# Applied after `dwell-cpu` on Sokoban: one slot per cell, and a longer fit.
grid: 6
tiles: true
image_size: 64
total_steps: 36000
prefill_steps: 20000
fit_updates: 32
lookahead: 1.5
