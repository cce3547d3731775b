"""The speed benchmarks of bench.py. Only machine.py, plain_loop.py, dwell_steps.py and trl_job.py import torch."""
