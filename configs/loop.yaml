# LOOP has no KL penalty and no value head.
method: loop
kl_coef: 0
warmup_updates: 0
