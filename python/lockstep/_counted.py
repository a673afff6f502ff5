"""The one line with which a script tells `lockstep check` what its loss is a mean over."""

import torch
from torch.overrides import handle_torch_function, has_torch_function


def counted(total: torch.Tensor, count: torch.Tensor | float) -> torch.Tensor:
    """Returns `total`, and declares it to be a sum over `count` items of this micro-batch.

    `lockstep check` then expects the step's loss to be the sum of all such totals, divided by the
    sum of their counts. Outside a check it has no effect.
    """
    if total.dim() != 0:
        raise ValueError(f"total has the shape {tuple(total.shape)}; give the sum, as one number")
    if has_torch_function((total,)):
        return handle_torch_function(counted, (total,), total, count)
    return total.clone()
