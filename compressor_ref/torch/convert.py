"""From NumPy to PyTorch."""

import numpy as np
import torch

from ..base.dtypes import BFLOAT16, Array


def from_numpy(array: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    """As `torch.from_numpy`, which does not know bfloat16."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)
