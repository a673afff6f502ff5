"""A small chat tokenizer, rows of each kind, and the reading of a prepared folder."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import transformers
from lockstep._prepare.job import prepare_job
from small_models import small_config

_CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ mood }}\n"
    "{% set body %}{{ m.content or '' }}{% for c in m.tool_calls %}{{ c.function | tojson }}"
    "{% endfor %}<|im_end|>\n{% endset %}BODY{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ mood }}\n{% endif %}"
)
PLAIN_TEMPLATE = _CHATML.replace("BODY", "{{ body }}")
# Transformers gives a mask of the assistant's turns only for this one.
MARKED_TEMPLATE = _CHATML.replace(
    "BODY",
    "{% if m.role == 'assistant' %}{% generation %}{{ body }}{% endgeneration %}"
    "{% else %}{{ body }}{% endif %}",
)
DPO = {"loss": {"dpo": {}}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


CHATS = [
    [user("What is the sky?"), assistant('It is "blue", café.')],
    [
        {"role": "system", "content": "Be short."},
        user("One?"),
        assistant("1"),
        user("And\ntwo?"),
        assistant("the  second 🙂"),
    ],
]


def save_chat_model(folder, template=PLAIN_TEMPLATE):
    """Saves a config and a byte-level tokenizer, in which common words join their space."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(
        ["What is the sky? It is blue, or it is green. user assistant"], trainer
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_start|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    config = small_config("llama")
    config.vocab_size, config.max_position_embeddings = len(tokenizer), 256
    config.eos_token_id = tokenizer.eos_token_id
    config.save_pretrained(folder)
    return tokenizer


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


@dataclass
class Prepared:
    job: dict
    warnings: list
    folder: Path

    @property
    def facts(self):
        return json.loads((self.folder / "prepared.json").read_text())

    @property
    def samples(self):
        """Returns each sample's tokens, and its labels as Transformers has them."""
        tokens, ends, targets = (
            np.load(self.folder / f"{name}.npy") for name in ("tokens", "ends", "targets")
        )
        labels = np.where(targets, tokens, -100)
        pairs = zip(np.split(tokens, ends[:-1]), np.split(labels, ends[:-1]), strict=True)
        return [(ids.tolist(), labels.tolist()) for ids, labels in pairs]


def prepare(folder, data, **changes):
    """Prepares a job in this process, for the model in `folder`/model."""
    job = {"model": {"hugging_face": "model"}, "data": data} | changes
    with mock.patch.dict(os.environ, LOCKSTEP_CACHE=str(folder / "cache")):
        result = prepare_job(job, folder)
    return Prepared(result.job, result.warnings, next(iter(result.locations.values()), None))


def stock_sample(tokenizer, messages, **options):
    row = tokenizer.apply_chat_template(
        messages, chat_template=MARKED_TEMPLATE, return_assistant_tokens_mask=True, **options
    )
    pairs = zip(row["input_ids"], row["assistant_masks"], strict=True)
    return row["input_ids"], [token if is_marked else -100 for token, is_marked in pairs]
