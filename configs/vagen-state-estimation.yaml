# A row of VAGEN's Table 2: Base, in another format.
format: state-estimation
estimator: token
judge: none
