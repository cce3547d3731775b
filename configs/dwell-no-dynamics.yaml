# The paper's ablation in which only the reward and termination losses train the prior.
dynamics_coef: 0
