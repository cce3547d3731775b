# GRPO keeps the KL penalty and has no value head.
method: grpo
warmup_updates: 0
