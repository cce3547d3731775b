# The paper's ablation in which the world model is frozen after the fit.
refresh_steps: 0
