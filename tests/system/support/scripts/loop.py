"""A training loop in plain PyTorch: loop.py NETWORK WORD...

Each word turns on a wrapper, a technique or a fault.
"""

import contextlib
import functools
import os
import sys

import networks
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

name, *words = sys.argv[1:]
has = words.__contains__
device = "cuda" if has("cuda") else "cpu"
if "RANK" in os.environ:
    # NCCL lets ranks share a GPU only if it takes them for separate hosts.
    os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo"}
    if has("cuda"):
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if has("cuda") else "gloo")
world = int(os.environ.get("WORLD_SIZE", 1))
slices = 2 if has("tp") else 1
rank, ranks = int(os.environ.get("RANK", 0)) // slices, world // slices
accumulation = 1 if has("once") else 3
# oneDNN has no LSTM in bf16 for a processor without AVX-512.
torch.backends.mkldnn.enabled = not (name == "lstm" and has("autocast"))
LIMIT = 0.05


def shard_tensors(model, mesh):
    for block in networks.blocks_of(model):
        if name == "llama":
            columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
            columns += ["mlp.gate_proj", "mlp.up_proj"]
            rows = ["self_attn.o_proj", "mlp.down_proj"]
        else:
            columns, rows = ["q", "k", "v", "up"], ["o", "down"]
            block.heads //= slices
        plan = {key: tp.ColwiseParallel() for key in columns}
        plan |= {key: tp.RowwiseParallel() for key in rows}
        if has("unsummed_slices"):
            plan["down"] = tp.RowwiseParallel(output_layouts=Partial())
        tp.parallelize_module(block, mesh, plan)
    if has("loss_parallel"):
        head = tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
        tp.parallelize_module(model, mesh, {"head": head})
    elif name == "decoder":
        tp.parallelize_module(model, mesh, {"head": tp.ColwiseParallel(output_layouts=Replicate())})


def wrap(model):
    narrow = {"param_dtype": torch.bfloat16} if has("policy") else {}
    narrow |= {"reduce_dtype": torch.bfloat16} if has("reduces_in_bf16") else {}
    mesh = None
    if has("tp"):
        mesh = init_device_mesh(device, (ranks, slices), mesh_dim_names=("data", "tensor"))
        shard_tensors(model, mesh["tensor"])
        mesh = mesh["data"]
    if has("fsdp2"):
        mesh = mesh or init_device_mesh(device, (ranks,))
        if has("hybrid"):
            mesh = init_device_mesh(device, (2, ranks // 2), mesh_dim_names=("replicas", "shards"))
        for module in (*networks.blocks_of(model), model):
            fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(**narrow))
    if has("fsdp1"):
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(networks.blocks_of(model)[0])}),
            device_id=torch.device(device),
            use_orig_params=has("orig"),
            mixed_precision=fsdp.MixedPrecision(**narrow) if narrow else None,
        )
    if has("ddp"):
        model = torch.nn.parallel.DistributedDataParallel(
            model, init_sync=not has("own_seeds"), find_unused_parameters=has("unused")
        )
        if has("compresses"):
            model.register_comm_hook(None, fp16_compress_hook)
    if has("compile") or has("inductor"):
        model = torch.compile(model, backend="inductor" if has("inductor") else "aot_eager")
    return model


def make_model():
    torch.manual_seed(rank if has("own_seeds") else 0)
    model = networks.make_model(name, 0.1 * has("dropout"))
    if has("unused"):
        model.spare = torch.nn.Linear(2, 2)
    if has("frozen") or has("reentrant"):
        next(model.parameters()).requires_grad_(False)
    if has("recompute") or has("reentrant") or has("forgets_masks"):
        for block in networks.blocks_of(model):
            block.forward = functools.partial(
                lambda forward, *args, **kwargs: checkpoint(
                    functools.partial(forward, **kwargs),
                    *args,
                    use_reentrant=has("reentrant"),
                    preserve_rng_state=not has("forgets_masks"),
                ),
                block.forward,
            )
    return model.to(
        device, torch.bfloat16 if has("pure") else torch.float64 if has("fp64") else None
    )


def make_optimizers(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    rate = 1e-2 * (ranks if has("scales_rate") else 1)
    if has("sgd"):
        return [torch.optim.SGD(trained, rate, momentum=0.9, nesterov=True, weight_decay=1e-2)]
    if has("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(trained, torch.optim.AdamW, lr=rate)]
    matrices, others = (
        [p for p in trained if (p.dim() == 2) == wanted] for wanted in (True, False)
    )
    if has("muon"):
        return [torch.optim.Muon(matrices, rate), torch.optim.AdamW(others, rate)]
    if has("groups"):
        return [
            torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], rate)
        ]
    trained = trained[:-1] if has("leaves_out") else trained
    return [torch.optim.AdamW(trained, rate, fused=has("fused"), foreach=False)]


def micro_batches(step):
    """This rank's. They have 2 or 3 samples."""
    owner = int(os.environ["RANK"]) if has("slices_read_apart") else rank
    owner = 0 if has("same_samples") else owner
    count = 2 if has("short_step") and step == 4 else accumulation
    batches = []
    for index in range(count):
        first = ((step * 8 + owner) * 4 + index) * 4
        rows = 3 if has("even") or (has("late") and step < 5) else 2 + (index + owner) % 2
        batch = default_collate([networks.make_sample(name, first + row) for row in range(rows)])
        if has("no_targets") and index == 1:
            batch["labels"].fill_(-100)
        dtype = torch.bfloat16 if has("pure") else torch.float64 if has("fp64") else torch.float32
        batches.append(
            {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in batch.items()}
        )
    return batches


def share_of(batch, batches):
    """The factor on the mean loss of a micro-batch. DDP and FSDP average over the ranks."""
    total = sum(networks.count_targets(other) for other in batches)
    if has("counts_padding"):
        total = torch.tensor(sum(other["labels"].numel() for other in batches))
    if has("mean_of_means") or has("short_step"):
        return 1 / accumulation
    if world > 1 and not has("counts_own_rank"):
        total = total.to(device)
        dist.all_reduce(total)
        total = total / slices / (1 if has("divides_twice") else ranks)
    return networks.count_targets(batch) / total * (accumulation if has("undivided") else 1)


def clip(model):
    if has("clips_shards"):
        shards = [p.grad.to_local() for p in model.parameters()]
        torch._foreach_mul_(shards, min(1, LIMIT / float(torch.nn.utils.get_total_norm(shards))))
    elif has("clips_by_hand"):
        gradients = [p.grad for p in model.parameters()]
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        torch._foreach_mul_(gradients, min(1, LIMIT / float(norm + 1e-6)))
    elif has("clips_values"):
        torch.nn.utils.clip_grad_value_(model.parameters(), LIMIT / 10)
    elif has("clip") and has("fsdp1"):
        model.clip_grad_norm_(LIMIT)
    elif has("clip") or has("clips_flat_shards") or (has("clips_on_rank_0") and rank == 0):
        clip_grad_norm_(model.parameters(), LIMIT)


def accumulate(model, batches, scaler):
    for index, batch in enumerate(batches):
        if has("clears_within"):
            model.zero_grad()
        is_last = index == len(batches) - 1 and not has("never_syncs")
        waits = (has("no_sync") or has("never_syncs")) and not is_last
        dtype = torch.float16 if has("fp16") else torch.bfloat16
        with model.no_sync() if waits else contextlib.nullcontext():
            with torch.autocast(device, dtype, enabled=has("autocast") or has("fp16")):
                loss = networks.mean_loss(name, model.module if has("bypasses") else model, batch)
            loss = scaler.scale(loss * share_of(batch, batches))
            if is_last or not has("one_backward"):
                loss.backward()
        if has("clips_each"):
            clip_grad_norm_(model.parameters(), LIMIT)
    if has("by_hand") or has("sums_ranks"):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if has("sums_ranks") else ranks


def train():
    model = make_model()
    optimizers = make_optimizers(model) if has("early_optimizer") else None
    model = wrap(model)
    optimizers = optimizers or make_optimizers(model)
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, lambda s: 1 - s / 100) for o in optimizers]
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20, enabled=has("fp16"))
    if has("warms_up"):
        networks.mean_loss(name, model, micro_batches(0)[0]).backward()
        model.zero_grad()
    for step in range(1, 101):
        accumulate(model, micro_batches(step), scaler)
        if not has("clips_scaled"):
            scaler.unscale_(optimizers[0])
        clip(model)
        if has("forgets_state"):
            optimizers[0].state.clear()
        for optimizer in optimizers * (2 if has("steps_twice") else 1):
            scaler.step(optimizer)
        scaler.update()
        if has("clips_late"):
            clip_grad_norm_(model.parameters(), LIMIT)
        if not has("never_clears"):
            model.zero_grad()
        if rank == 0 or not has("schedules_on_rank_0"):
            for schedule in schedules * (accumulation if has("schedules_each") else 1):
                schedule.step()
        if has("evaluates"):
            with torch.no_grad():
                networks.mean_loss(name, model.eval(), micro_batches(0)[0])
            model.train()


with contextlib.ExitStack() as stack:
    if has("loss_parallel"):
        stack.enter_context(tp.loss_parallel())
    if has("steps_under_autocast"):
        stack.enter_context(torch.autocast(device))
        has = [*words, "autocast"].__contains__
    train()
