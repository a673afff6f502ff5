"""The part of `lockstep check` that runs in a script's processes. It needs only PyTorch."""
