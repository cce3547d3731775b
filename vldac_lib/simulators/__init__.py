"""The built-in environments, one module per simulator. `vldac_lib.envs` holds the contract and the registry.

Simulator workers import these modules, so they must not import torch.
"""
