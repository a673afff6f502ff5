"""Small models of many families. Each entry makes (model, data, loss) for `lockstep.export`."""

import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional

ROWS = 12
MODELS = {}


def entry(make):
    MODELS[make.__name__] = make
    return make


def images(size, classes=5):
    return {"x": torch.randn(ROWS, 3, size, size), "y": torch.randint(classes, (ROWS,))}


def classify(model, x, y):
    return functional.cross_entropy(model(x), y)


def tokens(length=10, ignore=True):
    ids = torch.randint(3, 50, (ROWS, length))
    labels = ids.clone()
    if ignore:
        labels[torch.rand(ids.shape) < torch.linspace(0, 0.8, ROWS)[:, None]] = -100
    return {"input_ids": ids, "labels": labels}


def padding(length=10):
    return (torch.arange(length) < torch.randint(3, length + 1, (ROWS, 1))).long()


TRANSFORMER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@entry
def resnet():
    model = torchvision.models.ResNet(
        torchvision.models.resnet.Bottleneck,
        [1, 1, 1, 1],
        num_classes=5,
        groups=2,
        width_per_group=2,
    )
    return model, images(40), classify


@entry
def mobilenet():
    stages = [[1, 16, 1, 1], [2, 24, 2, 2]]
    model = torchvision.models.MobileNetV2(5, 0.5, stages, dropout=0.0)
    return model, images(16), classify


@entry
def densenet():
    return torchvision.models.DenseNet(4, (2, 2), 8, num_classes=5), images(24), classify


@entry
def shufflenet():
    model = torchvision.models.ShuffleNetV2([2, 1, 1], [8, 8, 16, 16, 32], num_classes=5)
    return model, images(40), classify


@entry
def convnext():
    block = torchvision.models.convnext.CNBlockConfig
    model = torchvision.models.ConvNeXt([block(8, 16, 1), block(16, None, 2)], num_classes=5)
    return model, images(16), classify


@entry
def swin():
    model = torchvision.models.SwinTransformer(
        [2, 2], 8, [2, 2], [2, 2], [4, 4], stochastic_depth_prob=0.0, num_classes=5
    )
    return model, images(16), classify


@entry
def vit():
    config = transformers.ViTConfig(**TRANSFORMER, image_size=16, patch_size=4, num_labels=5)
    data = images(16)
    data = {"pixel_values": data["x"], "labels": data["y"]}
    return transformers.ViTForImageClassification(config), data, None


@entry
def bert():
    config = transformers.BertConfig(**TRANSFORMER, **NO_DROPOUT, vocab_size=50)
    return transformers.BertForMaskedLM(config), tokens() | {"attention_mask": padding()}, None


@entry
def gpt_neox():
    config = transformers.GPTNeoXConfig(**TRANSFORMER, vocab_size=50)
    return transformers.GPTNeoXForCausalLM(config), tokens(), None


@entry
def gemma2():
    config = transformers.Gemma2Config(
        **TRANSFORMER, vocab_size=50, num_key_value_heads=1, head_dim=8, sliding_window=4
    )
    return transformers.Gemma2ForCausalLM(config), tokens(), None


@entry
def t5():
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2,
        dropout_rate=0.0, decoder_start_token_id=0,
    )  # fmt: skip
    data = {"input_ids": tokens()["input_ids"], "labels": tokens(6)["labels"]}
    return transformers.T5ForConditionalGeneration(config), data, None


@entry
def mixtral():
    config = transformers.MixtralConfig(
        **TRANSFORMER, vocab_size=50, num_key_value_heads=1, num_local_experts=4,
        experts_implementation="batched_mm",
    )  # fmt: skip
    return transformers.MixtralForCausalLM(config), tokens(), None


@entry
def segformer():
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16],
        patch_sizes=[3, 3], strides=[2, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
        decoder_hidden_size=8, num_labels=4, classifier_dropout_prob=0.0, drop_path_rate=0.0,
    )  # fmt: skip
    labels = torch.randint(4, (ROWS, 16, 16))
    labels[torch.rand(labels.shape) < torch.linspace(0, 0.8, ROWS)[:, None, None]] = 255
    data = {"pixel_values": images(16)["x"], "labels": labels}
    return transformers.SegformerForSemanticSegmentation(config), data, None


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        self.lstm = nn.LSTM(8, 8, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(16, 8, batch_first=True)
        self.head = nn.Linear(8, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        hidden = self.gru(self.lstm(self.embed(input_ids))[0])[0]
        return functional.nll_loss(
            self.head(hidden).log_softmax(-1).flatten(0, 1), labels.flatten()
        )


@entry
def recurrent():
    return Recurrent(), tokens(), None


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.core = nn.Transformer(16, 2, 2, 2, 24, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 50)
        self.register_buffer("class_weights", torch.rand(50) + 0.5)

    def forward(self, input_ids, labels):
        mask = nn.Transformer.generate_square_subsequent_mask(
            input_ids.shape[1], dtype=self.head.weight.dtype
        )
        x = self.embed(input_ids)
        logits = self.head(self.core(x, x, tgt_mask=mask, tgt_is_causal=True)).transpose(1, 2)
        return functional.cross_entropy(logits, labels, self.class_weights, label_smoothing=0.1)


@entry
def translator():
    return Translator(), tokens(), None


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inner, outer):
            return nn.Sequential(
                nn.Conv2d(inner, outer, 3, padding=1), nn.GroupNorm(2, outer), nn.SiLU(True)
            )

        self.down = nn.ModuleList([block(3, 4), block(4, 8)])
        self.middle = block(8, 8)
        self.up = nn.ModuleList([nn.ConvTranspose2d(16, 4, 2, 2), nn.Conv2d(8, 1, 1)])

    def forward(self, x, y):
        wide = self.down[0](x)
        narrow = self.down[1](functional.max_pool2d(wide, 2))
        x = self.up[0](torch.cat([self.middle(narrow), narrow], 1))
        return functional.mse_loss(self.up[1](torch.cat([x, wide], 1)), y)


@entry
def unet():
    return UNet(), {"x": images(8)["x"], "y": torch.randn(ROWS, 1, 8, 8)}, None


class Routed(nn.Module):
    """Each expert sees only its own rows, so shapes depend on the data."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 3)
        self.experts = nn.ModuleList(nn.Linear(6, 5) for _ in range(3))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        out = x.new_zeros(x.shape[0], 5)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            out.index_add_(0, rows, expert(x[rows]) * weight[rows, None])
        return out


@entry
def routed():
    return Routed(), {"x": torch.randn(ROWS, 6), "y": torch.randint(5, (ROWS,))}, classify


class Awkward(nn.Module):
    """Scalar, frozen and unused parameters, a teacher under no_grad, and writes through views."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.row = nn.Parameter(torch.randn(1, 4))
        self.unused = nn.Parameter(torch.randn(3, 4))
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.layers[1].weight.requires_grad_(False)
        self.teacher = nn.Linear(4, 4)
        self.offset = torch.arange(4.0)

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        row = self.row.expand(x.shape[0], -1)
        first = self.layers[0](x + self.offset)
        half = first[:, :2]
        second = self.layers[1](x)
        half.mul_(2)
        with torch.autocast("cpu", enabled=False):
            wide = (first + second).to(x.dtype)
            hidden = self.layers[2](self.layers[0](wide)) * self.scale + row
        return functional.smooth_l1_loss(hidden.reshape(x.shape[0] * 2, -1), target.view(-1, 2))


@entry
def awkward():
    return Awkward(), {"x": torch.randn(ROWS, 4)}, None
