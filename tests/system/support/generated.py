"""Draws small PyTorch models with their losses and data from a seed.

A model embeds a sequence, applies a few layers, pools, applies a few more, and has a loss of one to
three terms. No model draws random numbers in PyTorch, as the engine's would differ from those.
"""

import random

import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH = 4
CLASSES = 5
VOCABULARY = 7


class Custom(nn.Module):
    """Calls `function(self, h, batch)`, which may use a linear layer, a vector and a buffer."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.vector = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("kept", torch.rand(WIDTH))
        self.calls = 0
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, h, batch):
        return self.function(self, self.linear(h) + self.vector, batch)


def custom(function, **makers):
    return lambda: Custom(function, **{name: make() for name, make in makers.items()})


def with_backward(forward, backward):
    """Returns a Function's `apply`. `backward` gets the gradient and the input."""

    class Made(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    apply = Made.apply
    return custom(lambda m, h, b: apply(h))


def hooked(register):
    def make():
        module = Custom(lambda m, h, b: h.tanh())
        register(module)
        return module

    return make


def resting(make):
    def make_in_eval_mode():
        module = make()
        module.inner.eval()
        return module

    return make_in_eval_mode


def frozen():
    module = Custom(lambda m, h, b: h.sin())
    module.linear.weight.requires_grad_(False)
    return module


def tracks_the_mean(m, h, b):
    with torch.no_grad():
        m.kept.mul_(0.9).add_(h.reshape(-1, WIDTH).mean(0), alpha=0.1)
    return h


def assigns_a_buffer(m, h, b):
    h = h * m.kept
    m.kept = 0.5 * m.kept + 0.5 * m.vector.detach()
    return h * m.kept


def warms_up_in_a_buffer(m, h, b):
    m.kept += 0.25
    return h * m.kept.clone()


def warms_up_in_python(m, h, b):
    m.calls += 1
    return h * min(1, m.calls / 3)


def remembers(m, h, b):
    before, m.last = getattr(m, "last", 0), m.vector.detach().clone()
    return h + before


def keeps_its_first_vector(m, h, b):
    return h + vars(m).setdefault("first", m.vector.detach().clone())


def bounds_a_weight_by_its_data(m, h, b):
    m.vector.data = m.vector.data.clamp(-5, 5)
    return h


def shares_memory():
    module = Custom(lambda m, h, b: m.inner(h), inner=nn.Linear(WIDTH, WIDTH))
    module.inner.weight = nn.Parameter(module.linear.weight.t())
    return module


def freezes_for_a_call(m, h, b):
    m.linear.requires_grad_(False)
    h = m.linear(h)
    m.linear.requires_grad_(True)
    return h


def infers(m, h, b):
    with torch.inference_mode():
        target = m.linear(h)
    return h + target.clone()


def scales_a_gradient_by_a_hook(m, h, b):
    h.register_hook(lambda gradient: gradient * 0.5)
    return h


def writes_through_a_view(m, h, b):
    h[..., :2] *= 2
    h[..., 3] = 0.5
    return h


def clamps_unseen(m, h, b):
    with torch.no_grad():
        h.clamp_(-0.5, 0.5)
    return h


def routes(m, h, b):
    flat = h.reshape(-1, WIDTH)
    out = torch.zeros_like(flat)
    for expert, chosen in ((m.inner, flat[:, 0] > 0), (m.linear, flat[:, 0] <= 0)):
        (picked,) = torch.where(chosen)
        out.index_add_(0, picked, expert(flat[picked]))
    return out.view(h.shape)


def zeroes_by_a_mask(m, h, b):
    h = h.clone()
    h[b["flag"]] = 0.0
    return h


def two_views(m, h, b):
    both = m.inner(torch.cat([h, h.cos()]))
    return both[: h.shape[0]] - both.chunk(2)[1]


def linear():
    return nn.Linear(WIDTH, WIDTH)


def batch_norm(**options):
    return custom(
        lambda m, h, b: m.inner(h.reshape(-1, WIDTH)).view(h.shape),
        inner=lambda: nn.BatchNorm1d(WIDTH, **options),
    )


def calling(make):
    return custom(lambda m, h, b: m.inner(h), inner=make)


# These take the rows along dim 0 and the features along the last, with or without a dim between.
LAYERS = {
    "gelu": calling(nn.GELU),
    "layer_norm": calling(lambda: nn.LayerNorm(WIDTH)),
    "rms_norm": calling(lambda: nn.RMSNorm(WIDTH, eps=0.1)),
    "prelu": calling(nn.PReLU),
    "weight_norm": calling(lambda: nn.utils.parametrizations.weight_norm(linear())),
    "spectral_norm": calling(lambda: nn.utils.parametrizations.spectral_norm(linear())),
    "glu": custom(lambda m, h, b: F.glu(torch.cat([h, h.flip(-1)], -1))),
    "bilinear": custom(
        lambda m, h, b: m.inner(h, h.sin()), inner=lambda: nn.Bilinear(WIDTH, WIDTH, WIDTH)
    ),
    "unit_length": custom(lambda m, h, b: F.normalize(h, dim=-1)),
    "sorted": custom(lambda m, h, b: h.sort(-1).values + h.topk(1).values),
    "einsum": custom(lambda m, h, b: torch.einsum("...i,ij->...j", h, m.linear.weight)),
    "fourier": custom(lambda m, h, b: torch.fft.fft(h).real),
    "transposed": custom(lambda m, h, b: h.transpose(0, -1).softmax(0).transpose(0, -1)),
    "squeezed": custom(lambda m, h, b: h.unsqueeze(1).squeeze().softmax(1)),
    "distances": custom(lambda m, h, b: torch.cdist(h, m.linear.weight)),
    "frozen": frozen,
    "teacher": custom(lambda m, h, b: h + m.inner(h).detach(), inner=linear),
    "view_write": custom(writes_through_a_view),
    "unseen_write": custom(clamps_unseen),
    "experts": custom(routes, inner=linear),
    "masked_write": custom(zeroes_by_a_mask),
    "two_views": custom(two_views, inner=linear),
    # Modes and state.
    "batch_norm": batch_norm(),
    "batch_norm_without_buffers": batch_norm(track_running_stats=False),
    "resting_batch_norm": resting(batch_norm()),
    "resting_dropout": resting(calling(lambda: nn.Dropout(0.5))),
    "by_mode": custom(lambda m, h, b: h * 2 if m.training else h),
    "running_mean": custom(tracks_the_mean),
    "assigned_buffer": custom(assigns_a_buffer),
    "buffer_counter": custom(warms_up_in_a_buffer),
    "python_counter": custom(warms_up_in_python),
    "python_memory": custom(remembers),
    "first_call": custom(keeps_its_first_vector),
    "assigned_data": custom(bounds_a_weight_by_its_data),
    "shared_memory": shares_memory,
    "briefly_frozen": custom(freezes_for_a_call),
    "inference_mode": custom(infers),
    "value_branch": custom(lambda m, h, b: h if h.sum() > 0 else -h),
    "size_branch": custom(lambda m, h, b: h * 2 if h.shape[0] % 2 else h),
    # Hooks and custom gradients.
    "forward_hook": hooked(lambda m: m.linear.register_forward_hook(lambda _, i, o: o * 2)),
    "weight_hook": hooked(lambda m: m.vector.register_hook(lambda gradient: -gradient)),
    "tensor_hook": custom(scales_a_gradient_by_a_hook),
    "reversal": with_backward(lambda x: x.view_as(x), lambda g, x: -0.5 * g),
    "straight_through": with_backward(
        lambda x: (3 * x).round() / 3, lambda g, x: g * (x.abs() < 1)
    ),
    "centred_gradient": with_backward(torch.clone, lambda g, x: g - g.mean(0)),
    "gradient_by_rows": with_backward(torch.clone, lambda g, x: g / x.shape[0]),
    "clipped_gradient": with_backward(torch.clone, lambda g, x: g.clamp(-0.01, 0.01)),
    "reentrant": custom(lambda m, h, b: checkpoint(m.inner, h, use_reentrant=True), inner=linear),
    "checkpoint": custom(lambda m, h, b: checkpoint(m.inner, h, use_reentrant=False), inner=linear),
    # Rows that interact.
    "centred": custom(lambda m, h, b: h - h.mean(0)),
    "standardised_data": custom(lambda m, h, b: h * (b["x"].std() + b["x"].mean())),
    "centred_data": custom(lambda m, h, b: h + b["x"].mean((0, 1))),
    "softmax_over_rows": custom(lambda m, h, b: h.softmax(0)),
    "mixup": custom(lambda m, h, b: 0.7 * h + 0.3 * h.roll(1, 0)),
    "flipped_rows": custom(lambda m, h, b: h + h.flip(0)),
    "running_sum": custom(lambda m, h, b: h.cumsum(0) / 4),
    "first_row": custom(lambda m, h, b: h - h[:1]),
    "by_largest": custom(lambda m, h, b: h / h.abs().max()),
    "row_number": custom(
        lambda m, h, b: (h.movedim(0, -1) + torch.arange(len(h)) / 4).movedim(-1, 0)
    ),
    "scrambled": custom(lambda m, h, b: h.reshape(2, -1).t().reshape(h.shape)),
    "interleaved": custom(lambda m, h, b: h.movedim(-1, 0).flatten().view(h.shape)),
    "by_batch_size": custom(lambda m, h, b: h * 6 / h.shape[0]),
}


def attention(**options):
    return lambda: nn.MultiheadAttention(WIDTH, 2, **options)


def time_major(m, h, b):
    h = h.transpose(0, 1)
    return m.inner(h.reshape(-1, WIDTH)).view(h.shape).cumsum(0).transpose(0, 1)


def channels_first(make):
    return custom(lambda m, h, b: m.inner(h.transpose(1, 2)).transpose(1, 2), inner=make)


# These take rows, positions and features.
SEQUENCE_LAYERS = {
    "convolution": channels_first(lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "group_norm": channels_first(lambda: nn.GroupNorm(2, WIDTH)),
    "instance_norm": channels_first(lambda: nn.InstanceNorm1d(WIDTH, affine=True)),
    "tracked_instance_norm": channels_first(
        lambda: nn.InstanceNorm1d(WIDTH, track_running_stats=True)
    ),
    "lstm": custom(
        lambda m, h, b: m.inner(h)[0], inner=lambda: nn.LSTM(WIDTH, WIDTH, batch_first=True)
    ),
    "gru_over_rows": custom(lambda m, h, b: m.inner(h)[0], inner=lambda: nn.GRU(WIDTH, WIDTH)),
    "attention": custom(
        lambda m, h, b: m.inner(h, h, h, key_padding_mask=~b["mask"])[0],
        inner=attention(batch_first=True),
    ),
    "attention_over_rows": custom(lambda m, h, b: m.inner(h, h, h)[0], inner=attention()),
    "encoder": calling(lambda: nn.TransformerEncoderLayer(WIDTH, 2, 6, 0.0, batch_first=True)),
    "time_major": custom(time_major, inner=linear),
    "shifted": custom(lambda m, h, b: F.pad(h, (0, 0, 1, -1))),
    "embedding": custom(
        lambda m, h, b: h + m.inner(b["ids"]), inner=lambda: nn.Embedding(VOCABULARY, WIDTH, 0)
    ),
    "embedding_by_frequency": custom(
        lambda m, h, b: h + m.inner(b["ids"]),
        inner=lambda: nn.Embedding(VOCABULARY, WIDTH, scale_grad_by_freq=True),
    ),
    "embedding_bag": custom(
        lambda m, h, b: h + m.inner(b["ids"])[:, None],
        inner=lambda: nn.EmbeddingBag(VOCABULARY, WIDTH),
    ),
}

POOLINGS = {
    "mean": lambda h, b: h.mean(1),
    "max": lambda h, b: h.max(1).values,
    "first": lambda h, b: h[:, 0],
    "masked": lambda h, b: (h * b["mask"][..., None]).sum(1) / b["mask"].sum(1, keepdim=True),
    "last": lambda h, b: h[torch.arange(h.shape[0]), b["mask"].sum(1) - 1],
}


def token_losses(o):
    return F.cross_entropy(o["tokens"].transpose(1, 2), o["labels"], reduction="none")


def errors(o):
    return (o["pooled"] - o["target"]).square()


def balance(o):
    chosen = F.one_hot(o["logits"].argmax(1), CLASSES).double()
    return (chosen.mean(0) * o["logits"].softmax(1).mean(0)).sum()


def dice(o):
    p, y = o["tokens"][..., 0].sigmoid(), o["mask"]
    return 1 - 2 * (p * y).sum() / (p.sum() + y.sum())


def contrastive(o):
    return F.cross_entropy(o["pooled"] @ o["other"].T, torch.arange(len(o["pooled"])))


def two_view_contrastive(o):
    z = F.normalize(torch.cat([o["pooled"], o["other"]]), dim=1)
    n = o["pooled"].shape[0]
    scores = (z @ z.T).masked_fill(torch.eye(2 * n, dtype=torch.bool), -1e4)
    return F.cross_entropy(scores, torch.arange(2 * n).roll(n))


def decorrelation(o):
    z = o["pooled"] - o["pooled"].mean(0)
    return (z.T @ z / (len(z) - 1) - torch.eye(WIDTH)).square().sum()


CLASS_WEIGHTS = torch.tensor([0.5, 1, 2, 3, 0.25], dtype=torch.float64)

# Each term reads a dict of the model's outputs and the batch. The whole batch's value of these
# follows from those of the micro-batches.
ADDITIVE_TERMS = {
    "cross_entropy": lambda o: F.cross_entropy(o["logits"], o["y"]),
    "weighted": lambda o: F.cross_entropy(o["logits"], o["y"], CLASS_WEIGHTS, label_smoothing=0.1),
    "tokens": lambda o: F.cross_entropy(o["tokens"].flatten(0, 1), o["labels"].flatten()),
    "token_nll": lambda o: F.nll_loss(o["tokens"].log_softmax(2).transpose(1, 2), o["labels"]),
    "selected_tokens": lambda o: F.cross_entropy(o["tokens"][o["mask"]], o["labels"][o["mask"]]),
    "soft_targets": lambda o: F.cross_entropy(o["pooled"], o["target"].softmax(1)),
    "soft_tokens": lambda o: F.cross_entropy(
        o["tokens"].transpose(1, 2),
        F.one_hot(o["ids"] % CLASSES, CLASSES).transpose(1, 2).double(),
        CLASS_WEIGHTS,
        label_smoothing=0.2,
    ),
    "z_loss": lambda o: o["logits"].logsumexp(1).square().mean(),
    "masked_z_loss": lambda o: o["logits"].logsumexp(1)[o["y"] != -100].square().mean(),
    "sum_by_count": lambda o: token_losses(o).sum() / (o["labels"] != -100).sum(),
    "clamped_count": lambda o: (errors(o).sum(1) * o["flag"]).sum() / o["flag"].sum().clamp(min=1),
    "count_by_item": lambda o: token_losses(o).sum() / (o["mask"].sum().item() + 1),
    "by_column": lambda o: (token_losses(o).sum(0) / (o["mask"].sum(0) + 1e-3)).mean(),
    "by_sample": lambda o: (token_losses(o).sum(1) / o["mask"].sum(1)).mean(),
    "by_weights": lambda o: errors(o).mean(1) @ o["weights"] / o["weights"].sum(),
    "mse": lambda o: F.mse_loss(o["pooled"], o["target"]),
    "selected_mse": lambda o: F.mse_loss(o["pooled"][o["flag"]], o["target"][o["flag"]]),
    "masked_select": lambda o: errors(o).masked_select(o["flag"][:, None]).mean(),
    "summed": lambda o: F.huber_loss(o["pooled"], o["target"], reduction="sum") / 10,
    "by_numel": lambda o: errors(o).sum() / o["target"].numel(),
    "kl": lambda o: F.kl_div(
        o["pooled"].log_softmax(1), o["target"].softmax(1), reduction="batchmean"
    ),
    "logistic": lambda o: F.binary_cross_entropy_with_logits(o["logits"][:, 0], o["weights"]),
    "triplet": lambda o: F.triplet_margin_loss(o["pooled"], o["other"], o["target"]),
    "cosine": lambda o: 1 - F.cosine_similarity(o["pooled"], o["target"]).mean(),
    "stacked": lambda o: torch.stack([errors(o).mean(), token_losses(o).sum() / 20]).mean(),
    "learnt_weight": lambda o: errors(o).mean() * o["scale"].exp() - o["scale"],
    "normalised_rewards": lambda o: (
        o["logits"][:, 0] * (o["weights"] - o["weights"].mean())
    ).mean(),
    "weight_decay": lambda o: errors(o).mean() + o["scale"].square(),
}

RELATING_TERMS = {
    "contrastive": contrastive,
    "two_view_contrastive": two_view_contrastive,
    "root": lambda o: errors(o).mean().sqrt(),
    "dice": dice,
    "balance": balance,
    "variance": lambda o: o["pooled"].std(0).mean(),
    "decorrelation": decorrelation,
    "hardest": lambda o: errors(o).sum(1).topk(2).values.mean(),
    "worst": lambda o: errors(o).max(),
    "pairwise": lambda o: (
        (o["logits"][:, None, 0] - o["logits"][None, :, 0]).sigmoid().square().mean()
    ),
    "confident": lambda o: (errors(o) * (o["pooled"] > 0)).sum() / ((o["pooled"] > 0).sum() + 1),
    "above_the_median": lambda o: errors(o)[errors(o) >= errors(o).median()].mean(),
    "norm": lambda o: (o["pooled"] - o["target"]).norm(),
    "product": lambda o: errors(o).mean() * o["logits"].square().mean(),
    "by_selection": lambda o: errors(o)[o["flag"]].sum() / (errors(o)[o["flag"]].shape[0] + 1),
}
TERMS = ADDITIVE_TERMS | RELATING_TERMS


class Generated(nn.Module):
    def __init__(self, before, pooling, behind, terms):
        super().__init__()
        self.first = linear()
        self.before = nn.ModuleList((LAYERS | SEQUENCE_LAYERS)[name]() for name in before)
        self.behind = nn.ModuleList(LAYERS[name]() for name in behind)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.pooling, self.terms = pooling, terms

    def forward(self, **batch):
        h = self.first(batch["x"])
        for layer in self.before:
            h = layer(h, batch)
        pooled = POOLINGS[self.pooling](h, batch)
        for layer in self.behind:
            pooled = layer(pooled, batch)
        outputs = {"tokens": self.head(h), "pooled": pooled, "logits": self.head(pooled)}
        outputs |= {"other": h[:, -1], "scale": self.scale}
        return sum(TERMS[name](outputs | batch) * factor for name, factor in self.terms.items())


def data_of(rows, length=3):
    """Makes two batches. In each, the last three rows have no label and no flag."""
    size = (2 * rows, length)
    is_labelled = torch.arange(2 * rows) % rows < rows - 3
    is_first = torch.arange(2 * rows) % rows == 0
    mask = torch.arange(length) < torch.randint(1, length + 1, (2 * rows, 1))
    return {
        "x": torch.randn(*size, WIDTH, dtype=torch.float64),
        "ids": torch.randint(VOCABULARY, size),
        "mask": mask,
        "labels": torch.randint(CLASSES, size).masked_fill(~(mask & is_labelled[:, None]), -100),
        "y": torch.randint(CLASSES, size[:1]).masked_fill(~is_labelled, -100),
        "flag": is_first | (is_labelled & (torch.rand(2 * rows) < 0.6)),
        "target": torch.randn(2 * rows, WIDTH, dtype=torch.float64),
        "weights": torch.rand(2 * rows, dtype=torch.float64),
    }


def build(before=(), pooling="mean", behind=(), terms=None, rows=7, seed=0):
    """Returns a model in fp64, whose forward gives its loss, and two batches of `rows`."""
    torch.manual_seed(seed)
    return Generated(before, pooling, behind, terms or {"mse": 1}).double(), data_of(rows)


def draw(seed):
    """Returns arguments for `build`."""
    chance = random.Random(seed)
    terms = chance.sample(
        list(ADDITIVE_TERMS if chance.random() < 0.6 else TERMS), chance.randint(1, 3)
    )
    return {
        "before": chance.choices(
            [*LAYERS, *SEQUENCE_LAYERS, *SEQUENCE_LAYERS], k=chance.randint(0, 2)
        ),
        "pooling": chance.choice(list(POOLINGS)),
        "behind": chance.choices(list(LAYERS), k=chance.randint(0, 1)),
        "terms": {name: chance.choice([1, 1, 0.5, 0.1]) for name in terms},
        "rows": chance.choice([5, 6, 7, 8, 9, 11]),
        "seed": seed,
    }
