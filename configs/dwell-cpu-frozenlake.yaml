# Applied after `dwell-cpu` on FrozenLake: one slot per cell.
grid: 4
tiles: true
image_size: 64
