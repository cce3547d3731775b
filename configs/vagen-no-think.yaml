# A row of VAGEN's Table 2: Base, in another format.
format: no-think
estimator: token
judge: none
