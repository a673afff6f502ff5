"""Each covered operator and its backward against stock PyTorch in fp64."""

import pytest
import torch
from kernels import assert_near, portable, widened, with_gradients
from large_cases import large_cases, numbers
from operator_cases import COVERED, samples_of

TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.bfloat16: 2e-2}


def is_refused_in_a_graph(name, named):
    """These are the arguments that FirstUnportableArgument and IsPortableConvolution rule out."""
    return (
        "rounding_mode" in named
        or "decimals" in named
        or named.get("groups", 1) != 1
        or name.endswith("conv1d")
        or named.get("ord", 2) != 2
        or named.get("scale_grad_by_freq", False)
        or (name == "index_add" and named.get("alpha", 1) != 1)
        # It becomes a node of its own.
        or named.get("max_norm") is not None
        or (name.startswith("nn.functional.pad") and not name.endswith("constant"))
    )


def in_dtype(tensors, dtype):
    return [x.to(dtype) if x.is_floating_point() else x for x in tensors]


def test_the_samples_of_pytorch_match_its_results():
    assert len(COVERED) > 150
    failures = []
    for name in COVERED:
        for number, (call, inputs, named) in enumerate(samples_of(name)):
            if is_refused_in_a_graph(name, named):
                continue
            for dtype in (torch.float32, torch.float64):
                # A sample may name a dtype, so the stock operator gets the same inputs.
                wanted = with_gradients(call, *in_dtype(inputs, dtype))
                try:
                    with portable():
                        found = with_gradients(call, *in_dtype(inputs, dtype))
                    assert [x.dtype for x in found] == [x.dtype for x in wanted]
                    is_wide = all(x.dtype != torch.float32 for x in found)
                    assert_near(found, wanted, 1e-11 if is_wide else 2e-5)
                except (AssertionError, RuntimeError) as error:
                    failures.append(f"{name}, sample {number} in {dtype}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_large_and_awkward_shapes_match_fp64(dtype):
    for name, (call, inputs) in large_cases().items():
        # An optimizer's tensors never have 16 bits.
        if dtype == torch.bfloat16 and call.__name__ == "train":
            continue
        given = in_dtype(inputs, dtype)
        with portable():
            found = with_gradients(call, *given)
        assert all(x.dtype == dtype for x in found), name
        assert_near(found, with_gradients(call, *map(widened, given)), TOLERANCES[dtype], name)


def test_a_part_of_a_product_has_the_bits_of_the_whole():
    for rows, depth, columns in ((100, 600, 275), (7, 17, 9), (53, 257, 1)):
        left, right = numbers(rows, depth), numbers(depth, columns)
        with portable():
            part = left[rows // 3 :].t().contiguous().t() @ right[:, columns // 2 :]
            assert part.equal((left @ right)[rows // 3 :, columns // 2 :])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("aten::lgamma", lambda x: x.lgamma()),
        ("aten::acos", lambda x: x.long().acos()),
        ("aten::div.Tensor_mode", lambda x: x.div(x, rounding_mode="floor")),
        ("aten::sum.IntList_out", lambda x: torch.sum(x, 0, out=x.new_empty(0))),
        ("aten::addcdiv_", lambda x: x.addcdiv_(x.clone(), x.clone())),
        ("aten::linspace", lambda x: torch.linspace(0, 1, 9)),
        ("aten::embedding", lambda x: torch.embedding(x, x[0].long() * 0, scale_grad_by_freq=True)),
        ("a norm of the order 3", lambda x: torch.linalg.vector_norm(x, 3)),
    ],
)
def test_any_other_operator_is_refused_by_name(name, call):
    x = numbers(3, 3)
    with portable(), pytest.raises(RuntimeError, match=f"{name}.* has no portable kernel"):
        call(x)
    call(x)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_image_is_resized_as_pytorch_does_it(mode):
    for before, after in (((37, 91), (16, 16)), ((5, 3), (24, 31)), ((300, 20), (7, 20))):
        image = (numbers(3, *before) * 64 + 128).byte()
        for pixels, tolerance in ((image, 0), (image / 255, 2e-5)):
            wanted = torch.nn.functional.interpolate(pixels[None], after, mode=mode, antialias=True)
            found = torch.ops.lockstep_test.resize(pixels, after, mode == "bicubic")
            assert_near([found], wanted, tolerance)
