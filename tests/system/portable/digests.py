"""Prints a digest of what each large case and each of some attention cases gives, as JSON.

Usage: digests.py THREADS
"""

import hashlib
import json
import sys

import torch
from attention_cases import drawn
from kernels import portable, with_gradients
from large_cases import large_cases

torch.set_num_threads(int(sys.argv[1]))
digests = {}
with portable():
    cases = large_cases()
    cases |= {f"attention {seed}": (drawn(seed).attend, drawn(seed).inputs()) for seed in range(15)}
    for name, (call, inputs) in cases.items():
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            if dtype == torch.bfloat16 and call.__name__ == "train":
                continue
            given = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
            flat = [x.flatten().clone().view(torch.uint8) for x in with_gradients(call, *given)]
            digests[f"{name} in {dtype}"] = hashlib.sha256(torch.cat(flat).numpy()).hexdigest()
print(json.dumps(digests))
