# A row of VAGEN's Table 2: Base, with one advantage per turn.
estimator: turn
judge: none
