"""A tokenizer with a chat template, and made-up conversations for it."""

import json
import random

import tokenizers
import transformers

# TRL finds the answers by the `generation` marks.
TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' }}"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
LETTERS = "abcdefghijklmnopqrstuvwxyz "


def save_chat_tokenizer(folder):
    specials = ["<|pad|>", "<|end|>", "<|user|>", "<|assistant|>"]
    ids = {token: number for number, token in enumerate([*specials, *LETTERS])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    inner.add_special_tokens(specials)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token=specials[0], eos_token=specials[1], chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(generator, *roles):
    return [
        {"role": role, "content": "".join(generator.choices(LETTERS, k=generator.randint(1, 12)))}
        for role in roles
    ]


def write_chats(path, count, has_pairs=False):
    """Writes JSON Lines, and returns the rows."""
    generator = random.Random(0)
    rows = [
        {
            "prompt": turns(generator, "user"),
            "chosen": turns(generator, "assistant"),
            "rejected": turns(generator, "assistant"),
        }
        if has_pairs
        else {"messages": turns(generator, *["user", "assistant"] * generator.randint(1, 2))}
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows
