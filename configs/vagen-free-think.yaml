# A row of VAGEN's Table 2: Base, in another format.
format: free-think
estimator: token
judge: none
