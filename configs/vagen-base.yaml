# VAGEN's Base: the world-modelling format with masked token GAE, and no judge.
estimator: token
judge: none
