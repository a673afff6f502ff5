"""The samples with which PyTorch tests those of its operators that portable arithmetic covers."""

import sys
import types
import unittest

import kernels  # noqa: F401
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

# PyTorch's own samples need this package only as the base of a class that they do not use.
sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

# The operators of PyTorch's functions that have other names.
ATEN_NAMES = {
    "T": "numpy_T",
    "__getitem__": "index",
    "linalg.solve_triangular": "linalg_solve_triangular",
    "linalg.vector_norm": "linalg_vector_norm",
    "nn.functional.cross_entropy": "cross_entropy_loss",
    "nn.functional.logsigmoid": "log_sigmoid",
}
# Their samples do not survive a change of dtype, or have no gradient, or have one that is all
# rounding in PyTorch. The samples of layer_norm reach the same kernel as those of the last.
LEFT_OUT = ("as_strided", "resize_", "resize_as_", "nextafter", "native_layer_norm")


def aten_name(info):
    return ATEN_NAMES.get(info.name, info.name.removeprefix("nn.functional."))


COVERED = {
    info.full_name: info
    for info in op_db
    if torch.float32 in info.supported_dtypes("cpu")
    and "empty" not in info.name
    and info.name not in LEFT_OUT
    and torch.ops.lockstep_test.covers(f"aten::{aten_name(info)}")
}


def samples_of(name):
    """Yields each sample as a function, the tensors that it takes, and its named arguments."""
    info = COVERED[name]
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True):
        leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def call(*tensors, leaves=leaves, layout=layout, places=places):
            given = list(leaves)
            for place, tensor in zip(places, tensors, strict=True):
                given[place] = tensor if leaves[place].requires_grad else tensor.detach()
            args, kwargs = tree_unflatten(given, layout)
            return info(*args, **kwargs)

        yield call, [leaves[place].detach() for place in places], sample.kwargs
