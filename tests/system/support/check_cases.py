"""The scripts that `lockstep check` is tried on.

A case is "PROCESSES SCRIPT NETWORK WORD...", and names a file of scripts/ with its arguments.
"""

import json
import sys
import textwrap
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")

CORRECT = [
    "1 loop mlp",
    "1 loop mlp once sgd",
    "1 loop mlp dropout clip",
    "1 loop mlp fp64 clips_values",
    "3 loop mlp ddp no_sync groups",
    "3 loop mlp fsdp2 clip",
    "3 loop mlp fsdp1 orig clip",
    "2 loop mlp by_hand clips_by_hand",
    "2 loop mlp ddp zero clip",
    "2 loop mlp ddp pure sgd",
    "2 loop mlp ddp fp16 clip",
    "2 loop mlp ddp fp16 fused",
    "2 loop mlp ddp inductor",
    "1 loop resnet sgd",
    "1 loop resnet once clip",
    "2 loop resnet ddp sgd evaluates",
    "3 loop resnet ddp no_sync clip",
    "2 loop resnet fsdp2 sgd",
    "2 loop resnet fsdp1 clip",
    "2 loop resnet ddp autocast sgd",
    "2 loop resnet ddp compile sgd",
    "1 loop resnet inductor sgd",
    "2 loop resnet ddp recompute unused",
    "1 loop lstm clip warms_up",
    "2 loop lstm ddp no_sync",
    "2 loop lstm fsdp2 clip",
    "2 loop lstm ddp frozen sgd",
    "1 loop decoder muon clip",
    "2 loop decoder ddp no_targets",
    "2 loop decoder tp",
    "3 loop decoder fsdp2 frozen groups clip",
    "4 loop decoder tp fsdp2",
    "2 loop decoder tp loss_parallel",
    "2 loop decoder tp autocast",
    "4 loop decoder fsdp2 hybrid clip",
    "2 loop decoder fsdp1 orig recompute frozen",
    "2 loop decoder fsdp1 policy clip",
    "2 loop decoder fsdp2 compile",
    "2 loop llama ddp clip",
    "2 loop llama fsdp2 policy clip",
    "2 loop llama fsdp2 recompute evaluates",
    "2 loop llama fsdp1 clip",
    "2 loop llama tp",
    "2 loop llama ddp autocast dropout",
    "1 loop llama compile",
    "2 loop gpt2 ddp dropout recompute",
    "2 loop gpt2 fsdp2 groups clip",
    "2 loop gpt2 fsdp1 orig dropout",
    "1 loop gpt2 pure",
    "2 loop moe ddp",
    "1 with_accelerate mlp",
    "2 with_accelerate resnet",
    "2 with_accelerate llama weighs",
    "2 with_accelerate gpt2 weighs bf16 dropout",
    "1 with_trainer llama",
    "2 with_trainer llama recompute",
    "2 with_trainer gpt2 dropout",
    "1 with_trainer llama bf16",
    "2 with_trainer llama smooths",
    "2 with_trainer llama lora dropout recompute",
    "1 with_trainer llama sft",
    "2 with_trainer llama sft lora bf16",
    "2 with_trainer moe sft",
    "1 with_trainer llama dpo",
    "2 with_trainer llama dpo lora",
    "1 with_lightning mlp",
    "1 with_lightning resnet ddp",
    "1 with_lightning mlp ddp spawn dropout",
    "1 with_lightning llama once bf16",
    "1 with_lightning lstm manual",
]

# For each, the first difference's step, phase and pattern, and some words of its explanation.
FAULTY = {
    "2 loop llama fsdp2 mean_of_means": (1, "GRADIENT", "MEAN_OF_MEANS", "each micro-batch"),
    "2 loop lstm ddp mean_of_means autocast": (1, "GRADIENT", "MEAN_OF_MEANS", "each micro-batch"),
    "2 loop resnet fsdp2 mean_of_means late": (5, "GRADIENT", "MEAN_OF_MEANS", "2 to 3"),
    "2 loop decoder ddp counts_own_rank": (1, "GRADIENT", "MEAN_OF_MEANS", "each rank"),
    "2 loop decoder fsdp1 counts_padding": (1, "GRADIENT", "CONSTANT_RATIO", "what the divisor"),
    "2 loop mlp fsdp2 divides_twice clip": (1, "GRADIENT", "CONSTANT_RATIO", "divides again"),
    "1 loop resnet undivided": (
        1,
        "GRADIENT",
        "CONSTANT_RATIO",
        "not divided by the number of acc",
    ),
    "2 loop mlp sums_ranks": (1, "GRADIENT", "CONSTANT_RATIO", "are summed"),
    "1 loop mlp even short_step": (4, "GRADIENT", "CONSTANT_RATIO", "in 2 micro-batches"),
    "2 loop mlp ddp fp16 clip clips_scaled": (1, "GRADIENT", "CONSTANT_RATIO", "unscale_"),
    "2 loop gpt2 fsdp2 policy never_clears": (2, "GRADIENT", "NOT_CLEARED", "zero_grad"),
    "2 loop resnet ddp clears_within": (1, "GRADIENT", "UNEVEN_WEIGHTS", "micro-batch 1 of rank 0"),
    "1 loop mlp one_backward": (1, "GRADIENT", "UNEVEN_WEIGHTS", "No backward follows 2 calls"),
    "2 loop mlp ddp never_syncs": (1, "GRADIENT", "ONE_SHARD", "no_sync"),
    "2 loop decoder ddp bypasses": (1, "GRADIENT", "ONE_SHARD", "bypasses the DDP wrapper"),
    "2 loop mlp ddp own_seeds": (0, "INITIAL_STATE", "ONE_SHARD", "Seed all ranks"),
    "2 loop mlp ddp compresses": (1, "GRADIENT", "NARROW_SUM", "16 bits"),
    "2 loop decoder fsdp2 reduces_in_bf16": (1, "GRADIENT", "NARROW_SUM", "16 bits"),
    "2 loop decoder fsdp2 clips_shards": (1, "GRADIENT", "WRONG_CLIPPING", "norm of that shard"),
    "2 loop llama fsdp1 clips_flat_shards": (1, "NORM", "WRONG_CLIPPING", "under FSDP1"),
    "1 loop decoder clips_each": (1, "GRADIENT", "WRONG_CLIPPING", "before the step's last"),
    "1 loop mlp clips_late": (1, "NORM", "WRONG_CLIPPING", "Move it"),
    "2 loop mlp ddp clips_on_rank_0": (1, "NORM", "ONE_SHARD", "clip them alike"),
    "2 loop mlp ddp schedules_on_rank_0": (2, "PARAMETER", "ONE_SHARD", "scheduler"),
    "1 loop decoder reentrant": (1, "GRADIENT", "MISSING_GRADIENT", "reentrant"),
    "1 loop mlp dropout forgets_masks": (1, "GRADIENT", None, "random numbers"),
    "2 loop decoder tp even slices_read_apart": (1, "GRADIENT", "ONE_SHARD", "same batch"),
    "2 loop decoder tp unsummed_slices": (1, "GRADIENT", "ONE_SHARD", "must be summed"),
    "2 loop mlp fsdp2 early_optimizer": (1, "PARAMETER", "WRONG_UPDATE", "make it after"),
    "1 loop mlp forgets_state": (2, "PARAMETER", "WRONG_UPDATE", "keeps its state"),
    "1 loop mlp steps_twice": (1, "PARAMETER", "WRONG_UPDATE", "second `step`"),
    "1 loop mlp steps_under_autocast": (2, "LOSS", None, "autocast block"),
    "2 with_accelerate llama": (1, "GRADIENT", "MEAN_OF_MEANS", "mean of means"),
    "1 with_accelerate mlp divides_again bf16": (1, "GRADIENT", "CONSTANT_RATIO", "divided twice"),
    "1 with_accelerate resnet clears_model": (1, "GRADIENT", "UNEVEN_WEIGHTS", "zero_grad"),
    "1 with_accelerate mlp clips_each": (1, "GRADIENT", "WRONG_CLIPPING", "before the step's last"),
    "1 with_trainer llama own_loss": (1, "GRADIENT", "MEAN_OF_MEANS", "a factor of 3"),
    "1 with_trainer gpt2 drops_count lora dropout": (1, "GRADIENT", "MEAN_OF_MEANS", "micro-batch"),
    "2 with_trainer llama sft counts_own_rank bf16": (1, "GRADIENT", "MEAN_OF_MEANS", "each rank"),
    "1 with_lightning decoder ddp": (1, "GRADIENT", "MEAN_OF_MEANS", "mean of means"),
    "1 with_lightning mlp divides_again": (1, "GRADIENT", "CONSTANT_RATIO", "divided twice"),
    "1 with_lightning resnet never_clears": (2, "GRADIENT", "NOT_CLEARED", "zero_grad"),
}


def launcher(processes):
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    return [sys.executable, *(["-m", "torch.distributed.run", *flags] if processes > 1 else [])]


def command_of(case):
    processes, script, *arguments = case.split()
    return [*launcher(int(processes)), str(SCRIPTS / f"{script}.py"), *arguments]


def check(cli, command, *flags, code=0):
    return json.loads(cli("check", "--json", *flags, "--", *command, code=code).stdout)


def write_script(cli, *parts):
    """Writes train.py from indented pieces of source, and returns the command that runs it."""
    (cli.folder / "train.py").write_text("\n".join(map(textwrap.dedent, parts)))
    return [sys.executable, "train.py"]
