"""What the benchmarks of fine-tuning share: the model, and how to start Lockstep."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]
LOCKSTEP = ROOT / "bazel-bin/dist/bin/lockstep"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model's template, with the marks by which the peers find the answers. Lockstep needs none.
MARKED_TEMPLATE = (
    "{% for message in messages %}"
    "{% if loop.first and message.role != 'system' %}{{ '<|im_start|>system\\nYou are a helpful "
    "AI assistant named SmolLM, trained by Hugging Face<|im_end|>\\n' }}{% endif %}"
    "{{ '<|im_start|>' + message.role + '\\n' }}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>\\n' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}"
)


def use_checkout(folder: Path) -> None:
    """Makes the command line use this Python, the checkout's package, and an empty cache."""
    os.environ["LOCKSTEP_CACHE"] = str(folder / "cache")
    os.environ["LOCKSTEP_PYTHON"] = sys.executable
    os.environ["PYTHONPATH"] = str(ROOT / "python")
