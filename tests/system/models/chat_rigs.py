"""Builds conversations and tokenizers, and reads back what `lockstep.write_chat` has written."""

import itertools
import json

import lockstep
import tokenizers
import transformers
from safetensors.numpy import load_file

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tells the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
            },
        },
    }
]
ARGUMENTS = {"city": "Zürich", "days": 2}
ARGUMENTS_TEXT = '{"city": "Zürich", "days": 2}'


def message(role, content, **keys):
    return {"role": role, "content": content, **keys}


def user(content, **keys):
    return message("user", content, **keys)


def assistant(content, **keys):
    return message("assistant", content, **keys)


def call(arguments=ARGUMENTS, call_id="call00001"):
    function = {"name": "weather", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def reply(content, call_id="call00001"):
    return message("tool", content, tool_call_id=call_id, name="weather")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def byte_tokenizer(template, added=()):
    """Has a token for each byte, so that a target's borders show to the character."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(alphabet, itertools.count())), []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, bos_token="<s>", eos_token="</s>"
    )


def write(folder, tokenizer, *records, **options):
    """Returns the `input_ids` and `labels` of the first record's row, without padding."""
    source, target = folder / "chat.jsonl", folder / "chat.safetensors"
    source.write_text("".join(json.dumps(record) + "\n" for record in records))
    lockstep.write_chat(source, tokenizer, target, sequence_length=4096, **options)
    rows = load_file(target)
    used = rows["attention_mask"][0] == 1
    return rows["input_ids"][0][used].tolist(), rows["labels"][0][used].tolist()


def targets(tokenizer, labels):
    """Returns the text of each run of targets."""
    runs = itertools.groupby(labels, lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_target, run in runs if is_target]


def transformers_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def transformers_labels(tokenizer, messages, **options):
    """Returns the labels that the template's `generation` marks give in Transformers."""
    row = tokenizer.apply_chat_template(
        messages, return_dict=True, return_assistant_tokens_mask=True, **options
    )
    pairs = zip(row["input_ids"], row["assistant_masks"], strict=True)
    return [token if is_marked else -100 for token, is_marked in pairs]
