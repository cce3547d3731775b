# A row of VAGEN's Table 2: Base, in another format.
format: transition-modelling
estimator: token
judge: none
