"""Calls the engine's portable kernels from Python.

The library defines the same operators as the exporter in `lockstep._transformers`, so this folder's
tests cannot share a process with tests that export a model.
"""

import torch
from harness import BUILT

torch.ops.load_library(BUILT / "tests/portable/libportable.so")
_KEY = torch._C._parse_dispatch_key(torch.ops.lockstep_test.portable_key())


def portable():
    """Within this context, PyTorch's operators run as they do in a portable job."""
    return torch._C._IncludeDispatchKeyGuard(_KEY)


def with_gradients(function, *inputs):
    """Returns the function's results, and then the gradients of the inputs that take one.

    The gradient of each result is a pattern of small fractions, which every dtype holds exactly.
    """
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = [
        result
        for result in torch.utils._pytree.tree_leaves(function(*leaves))
        if isinstance(result, torch.Tensor)
    ]
    outputs = [result for result in results if result.requires_grad]
    if not outputs:
        return results
    seeds = [
        ((torch.arange(y.numel()) * 7 % 13 - 5).to(y.dtype) / 8).view(y.shape) for y in outputs
    ]
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    if not trained:
        return results
    gradients = torch.autograd.grad(outputs, trained, seeds, materialize_grads=True)
    return [tensor.detach() for tensor in (*results, *gradients)]


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def assert_near(found, wanted, tolerance, label=""):
    """The tolerance is relative to the largest finite element of each wanted tensor, or to 1."""
    assert len(found) == len(wanted), label
    for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        exact = widened(theirs)
        sizes = exact[exact.isfinite()].abs() if exact.is_floating_point() else exact.new_zeros(0)
        scale = max(sizes.max().item(), 1) if sizes.numel() else 1
        torch.testing.assert_close(
            widened(ours),
            exact,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda text, index=index: f"{label}, tensor {index}: {text}",
        )
