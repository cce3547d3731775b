# VAGEN's Full: the world-modelling format with Bi-Level GAE and a judge. It is vagen.py's default.
estimator: bi-level
judge: auto
