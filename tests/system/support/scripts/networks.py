"""The models and data of the scripts. Micro-batches differ in their lengths and their targets."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 67
LANGUAGE_MODELS = ("llama", "gpt2", "moe")


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.head_size = heads, width // heads
        self.norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (self.heads, self.head_size)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.relu(self.up(self.mlp_norm(x))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 24)
        self.layers = nn.ModuleList(Block(24, 6) for _ in range(2))
        self.head = nn.Linear(24, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x):
        return functional.relu(x + self.body(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.layers = nn.Sequential(Residual(12), Residual(12))
        self.head = nn.Linear(12, 5)

    def forward(self, images):
        return self.head(self.layers(self.stem(images)).mean((2, 3)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 12)
        self.layers = nn.ModuleList([nn.LSTM(12, 10, batch_first=True)])
        self.head = nn.Linear(10, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.layers[0](self.embed(tokens))[0])


class Regressor(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        )
        self.head = nn.Linear(7, 3)

    def forward(self, x):
        return self.head(self.layers(x))


def make_model(name, dropout=0.0):
    own = {"decoder": Decoder, "resnet": ResNet, "lstm": Tagger, "mlp": lambda: Regressor(dropout)}
    if name in own:
        return own[name]()
    import transformers

    shared = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": dropout}
    if name == "gpt2":
        drops = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
        config = transformers.GPT2Config(n_embd=24, n_layer=2, n_head=4, **drops, **shared)
    elif name == "moe":
        routing = {"num_local_experts": 4, "output_router_logits": True}
        config = transformers.MixtralConfig(**routing, **sizes, **shared)
    else:
        config = transformers.LlamaConfig(**sizes, **shared)
    return transformers.AutoModelForCausalLM.from_config(config)


def blocks_of(model):
    return next(m for name, m in model.named_modules() if name.split(".")[-1] in ("layers", "h"))


def make_sample(name, index):
    generator = torch.Generator().manual_seed(index)
    if name == "resnet":
        return {"x": torch.randn(3, 14, 14, generator=generator), "y": torch.tensor(index * 7 % 5)}
    if name == "mlp":
        return {"x": torch.randn(7, generator=generator), "y": torch.randn(3, generator=generator)}
    tokens = torch.randint(3, VOCABULARY, (10,), generator=generator)
    prompt = int(torch.randint(1, 9, (), generator=generator))
    return {"input_ids": tokens, "labels": tokens.where(torch.arange(10) >= prompt, -100)}


def make_dataset(name, samples=400):
    return [make_sample(name, index) for index in range(samples)]


def count_targets(batch):
    return (
        (batch["labels"][:, 1:] != -100).sum()
        if "labels" in batch
        else torch.tensor(len(batch["y"]))
    )


def mean_loss(name, model, batch):
    if name in LANGUAGE_MODELS:
        return model(**batch).loss
    if name == "mlp":
        return 0.5 * functional.mse_loss(model(batch["x"]), batch["y"])
    if name == "resnet":
        return functional.cross_entropy(model(batch["x"]), batch["y"], label_smoothing=0.1)
    scores, targets = model(batch["input_ids"])[:, :-1].float(), batch["labels"][:, 1:]
    if name == "decoder":
        return functional.cross_entropy(scores.flatten(0, 1), targets.flatten())
    picked = scores.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return -(picked * (targets >= 0)).sum() / (targets >= 0).sum()
