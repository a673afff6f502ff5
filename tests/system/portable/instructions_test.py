"""The kernels and a class's constants have the same bits on each instruction set."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT

CONSTANTS = """
import hashlib, transformers
from lockstep._transformers import initial, model

digest = hashlib.sha256()
for kind in (transformers.Gemma2Config, transformers.MambaConfig, transformers.XGLMConfig):
    built = model._instantiate(kind(num_hidden_layers=1), "CAUSAL_LM")
    initial.initialise(built)
    tensors = [one for one in (*built.parameters(), *built.buffers()) if not one.is_meta]
    assert tensors
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().numpy())
print(digest.hexdigest())
"""


def output_of(arguments, instructions):
    paths = [str(ROOT / "python"), str(ROOT / "tests/system/support")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if instructions:
        variables["ATEN_CPU_CAPABILITY"] = instructions
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout


@functools.cache
def digests(instructions, threads):
    script = Path(__file__).with_name("digests.py")
    return json.loads(output_of([script, str(threads)], instructions))


@pytest.mark.parametrize(
    ("instructions", "threads"), [("default", 5), pytest.param("avx2", 2, marks=pytest.mark.full)]
)
def test_each_kernel_gives_the_same_bits(instructions, threads):
    assert digests(instructions, threads) == digests(None, 1)


@pytest.mark.full
def test_the_constants_of_a_class_do_not_depend_on_the_client():
    assert output_of(["-c", CONSTANTS], "default") == output_of(["-c", CONSTANTS], None)
