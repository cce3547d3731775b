"""The regularizers that keep the latent states from collapsing, one pure function each."""

import torch
from torch import Tensor


def compute_sigreg_loss(samples: Tensor, directions: Tensor) -> Tensor:
    """Return SIGReg: the Epps-Pulley distance of projected `samples` from a standard normal, averaged over directions.

    Args:
        samples: [sample_count, size].
        directions: [size, direction_count], of any norm.
    """
    knots = torch.linspace(0, 5, 9, device=samples.device)  # half of the 17 from -5 to 5, as the integrand is even
    projections = samples @ (directions / directions.norm(dim=0))
    angles = projections[..., None] * knots
    normal_characteristic_function = (-(knots**2) / 2).exp()
    squared_real_errors = (angles.cos().mean(0) - normal_characteristic_function).square()
    squared_imaginary_errors = angles.sin().mean(0).square()
    weights = (-(knots**2)).exp()
    return 2 * torch.trapezoid((squared_real_errors + squared_imaginary_errors) * weights, knots).mean()


def compute_variance_loss(samples: Tensor) -> Tensor:
    """Return the mean hinge loss of each dimension's standard deviation below 1. `samples` is [sample_count, size]."""
    std = (samples.var(0, correction=0) + 1e-6).sqrt()
    return (1 - std).relu().mean()
