"""Data sets of answers and of pairs, against Transformers and TRL."""

import csv
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from dataset_rigs import (
    CHATS,
    DPO,
    MARKED_TEMPLATE,
    assistant,
    prepare,
    save_chat_model,
    stock_sample,
    user,
    write_lines,
)
from lockstep._errors import PreparationError
from small_models import save_tokenizer

MESSAGES = [{"messages": chat} for chat in CHATS]
SKY = [user("What is the sky?")]
BLUE, GREEN = [assistant("It is blue.")], [assistant("It is green.")]


@pytest.fixture
def tokenizer(tmp_path):
    return save_chat_model(tmp_path / "model")


def prepare_rows(folder, rows, job=None, **fields):
    return prepare(
        folder, {"dataset": write_lines(folder / "a.jsonl", rows), **fields}, **job or {}
    )


def write_csv(path, rows, spell=json.dumps):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        cells = (
            [one if isinstance(one, str) else spell(one) for one in row.values()] for row in rows
        )
        csv.writer(file).writerows([rows[0], *cells])


def as_sharegpt(chat):
    speakers = {"user": "human", "assistant": "gpt", "system": "system"}
    return {"conversations": [{"from": speakers[m["role"]], "value": m["content"]} for m in chat]}


WRITERS = {
    "a.jsonl": lambda path: write_lines(path, MESSAGES),
    "sharegpt.json": lambda path: path.write_text(
        json.dumps(list(map(as_sharegpt, CHATS)), indent=1)
    ),
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(MESSAGES), path),
    "strings.parquet": lambda path: pq.write_table(
        pa.table({"Messages": list(map(json.dumps, CHATS))}), path
    ),
    "json.csv": lambda path: write_csv(path, MESSAGES),
    "pandas.csv": lambda path: write_csv(path, MESSAGES, repr),
    "saved": lambda path: datasets.Dataset.from_list(MESSAGES).save_to_disk(path),
    "typed.parquet": lambda path: datasets.Dataset.from_list(
        MESSAGES, datasets.Features({"messages": datasets.List(datasets.Json())})
    ).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_gives_the_tokens_and_the_mask_of_transformers(tmp_path, tokenizer, name):
    WRITERS[name](tmp_path / name)
    prepared = prepare(tmp_path, {"dataset": name})
    wanted = [stock_sample(tokenizer, chat) for chat in CHATS]
    assert prepared.samples == wanted
    assert prepared.warnings == []
    facts = prepared.facts
    assert (facts["format_version"], facts["kind"], facts["classes"]) == (2, "answers", 0)
    assert facts["targets"] == sum(label != -100 for _, labels in wanted for label in labels)
    assert facts["example"] == [
        ["<|im_start|>user\nWhat is the sky?<|im_end|>\n<|im_start|>assistant\n", False],
        ['It is "blue", café.<|im_end|>\n', True],
    ]


def test_the_nulls_that_parquet_adds_to_structs_do_not_reach_the_text(tmp_path, tokenizer):
    def row(name, key):
        schema = {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}
        call = {"type": "function", "function": {"name": name, "arguments": {key: "x"}}}
        asking = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [*SKY, asking], "tools": [{"type": "function", "function": schema}]}

    rows = [row("weather", "city"), row("clock", "zone"), {"messages": SKY + BLUE, "tools": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    wanted = [stock_sample(tokenizer, one["messages"], tools=one["tools"]) for one in rows]
    assert prepare(tmp_path, {"dataset": "a.parquet"}).samples == wanted


TRL_ROWS = {
    "messages": MESSAGES,
    "completion": [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in CHATS],
    "plain_completion": [
        {"prompt": "The sky is", "completion": " blue."},
        {"prompt": "The sky is ", "completion": "green<|im_end|>"},
    ],
    "pairs": [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": GREEN} for chat in CHATS],
    "implicit_pairs": [{"chosen": chat, "rejected": chat[:-1] + GREEN} for chat in CHATS],
    "plain_pairs": [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
        # The space joins the first word of only one answer.
        {"prompt": "The sky is ", "chosen": "blue.", "rejected": "7"},
    ],
    "implicit_plain_pairs": [
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"chosen": "It is blue", "rejected": "It is black"},
        {"chosen": "It is", "rejected": "It is green"},
    ],
}


@pytest.mark.full
@pytest.mark.parametrize("name", TRL_ROWS)
def test_tokens_and_targets_are_those_of_trl(tmp_path, tokenizer, name):
    import trl

    rows, is_pairs = TRL_ROWS[name], "pairs" in name
    found = prepare_rows(tmp_path, rows, DPO if is_pairs else {}).samples
    config = transformers.AutoConfig.from_pretrained(tmp_path / "model")
    model, reference = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    usual = {"output_dir": tmp_path / "trl", "use_cpu": True, "bf16": False, "report_to": []}
    tokenizer.chat_template = MARKED_TEMPLATE
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    if is_pairs:
        made = trl.DPOTrainer(model, reference, trl.DPOConfig(**usual), **given).train_dataset
        wanted = [
            (row["prompt_ids"] + row[key], [-100] * len(row["prompt_ids"]) + row[key])
            for row in made
            for key in ("chosen_ids", "rejected_ids")
        ]
    else:
        settings = trl.SFTConfig(**usual, assistant_only_loss=name == "messages")
        made = trl.SFTTrainer(model, settings, **given).train_dataset
        wanted = [(row["input_ids"], row["labels"]) for row in made]
    assert found == wanted


PAIR_FORMS = {
    "explicit": {"prompt": SKY, "chosen": BLUE, "rejected": GREEN},
    "implicit": {"chosen": SKY + BLUE, "rejected": SKY + GREEN},
    "repeated": {"prompt": SKY, "chosen": SKY + BLUE, "rejected": SKY + GREEN},
    "string_prompt": {"prompt": SKY[0]["content"], "chosen": BLUE, "rejected": GREEN},
    "string_answers": {"prompt": SKY, "chosen": "It is blue.", "rejected": "It is green."},
    "ultrafeedback": {
        "prompt": SKY[0]["content"],
        "chosen": SKY + BLUE,
        "rejected": SKY + GREEN,
        "messages": SKY + BLUE,
    },
}


@pytest.mark.parametrize("form", PAIR_FORMS)
def test_every_form_of_a_pair_gives_both_conversations(tmp_path, tokenizer, form):
    write_csv(tmp_path / "a.csv", [PAIR_FORMS[form]])
    pq.write_table(pa.Table.from_pylist([PAIR_FORMS[form]]), tmp_path / "a.parquet")
    for name in ("a.parquet", "a.csv"):
        prepared = prepare(tmp_path, {"dataset": name}, **DPO)
        assert prepared.samples == [stock_sample(tokenizer, SKY + one) for one in (BLUE, GREEN)]
        assert prepared.warnings == []
    assert (prepared.facts["kind"], prepared.facts["samples"]) == ("pairs", 2)
    answers = [text for text, is_target in prepared.facts["example"] if is_target]
    assert answers == ["It is blue.<|im_end|>\n", "It is green.<|im_end|>\n"]


def test_without_dpo_the_job_chooses_among_the_forms_of_a_row(tmp_path, tokenizer):
    rows, wanted = [PAIR_FORMS["ultrafeedback"]] * 2, [stock_sample(tokenizer, SKY + BLUE)] * 2
    prepared = prepare_rows(tmp_path, rows)
    assert prepared.samples == wanted
    assert "line 1 and 1 more: `chosen` and `rejected` are not used" in prepared.warnings[1]
    assert (
        prepare_rows(tmp_path, rows, allow_unused=["prompt", "chosen", "rejected"]).warnings == []
    )
    rejected = prepare_rows(tmp_path, rows, columns={"messages": "rejected"})
    assert rejected.samples == [stock_sample(tokenizer, SKY + GREEN)] * 2
    explicit = [PAIR_FORMS["explicit"]] * 2
    assert prepare_rows(tmp_path, explicit, columns={"completion": "chosen"}).samples == wanted


def test_the_template_and_its_variables_come_from_the_job(tmp_path, tokenizer):
    rows = [{"chat": CHATS[0]}, {"chat": CHATS[1], "chat_template_kwargs": {"mood": "?"}}]
    fields = {"columns": {"messages": "chat"}, "chat_template_kwargs": {"mood": "!"}}
    prepared = prepare_rows(tmp_path, rows, chat_template=MARKED_TEMPLATE, **fields)
    assert prepared.samples == [
        stock_sample(tokenizer, chat, mood=mood) for chat, mood in zip(CHATS, "!?", strict=True)
    ]
    assert list(prepared.job["data"]) == ["prepared", "prepared_with"]
    (warning,) = prepared.warnings
    assert "an export keeps the tokenizer's" in warning
    assert (
        prepare_rows(tmp_path, rows, chat_template=tokenizer.chat_template, **fields).warnings == []
    )


def test_an_end_of_turn_at_which_the_model_would_not_stop_gets_a_warning(tmp_path, tokenizer):
    def warnings(**model):
        return prepare_rows(
            tmp_path, MESSAGES, {"model": {"hugging_face": "model", **model}}
        ).warnings

    end = tokenizer.eos_token_id
    assert warnings() == []
    transformers.GenerationConfig(eos_token_id=[7, 8]).save_pretrained(tmp_path / "model")
    (warning,) = warnings()
    assert "end in <|im_end|>, but the model's eos_token_id is [7, 8]" in warning
    assert warnings(config={"eos_token_id": end}) == []
    (warning,) = warnings(config={"eos_token_id": end}, lora={})
    assert warning.endswith(f"generate with eos_token_id={end}")


def test_a_long_example_is_shortened_around_its_borders(tmp_path, tokenizer):
    chat = [user("a " * 9000), assistant("b " * 9000), *CHATS[0]]
    example = prepare_rows(tmp_path, [{"messages": chat}]).facts["example"]
    assert [is_target for _, is_target in example] == [False, True] * 2
    assert 3900 < sum(len(text) for text, _ in example) <= 4000
    assert example[1][0].endswith("b <|im_end|>\n")


def test_a_tokenizer_of_another_kind_keeps_its_first_token_and_its_spaces(tmp_path, tokenizer):
    unigram = save_tokenizer(tmp_path / "unigram")
    rows = [{"prompt": "the sky", "completion": " is blue"}]
    prepared = prepare_rows(tmp_path, rows, tokenizer_folder="unigram")
    ids, start = unigram("the sky is blue</s>")["input_ids"], len(unigram("the sky")["input_ids"])
    assert prepared.samples == [(ids, [-100] * start + ids[start:])]
    with pytest.raises(PreparationError, match="has no chat template; give one as chat_template"):
        prepare_rows(tmp_path, MESSAGES, tokenizer_folder="unigram")


def test_a_tokenizer_without_offsets_serves_only_text(tmp_path, tokenizer):
    slow = transformers.ByT5Tokenizer()
    slow.save_pretrained(tmp_path / "slow")
    prepared = prepare_rows(tmp_path, [{"text": "café"}], tokenizer_folder="slow")
    assert prepared.facts["example"] == [["café</s>", True]]
    with pytest.raises(PreparationError, match="ByT5Tokenizer gives no offsets"):
        prepare_rows(tmp_path, MESSAGES, tokenizer_folder="slow")


@pytest.mark.parametrize(
    ("rows", "job", "fields", "words"),
    [
        ([*MESSAGES, {"messages": SKY}], {}, {}, "a.jsonl: line 3: it has no assistant's answer"),
        ([{"messages": 3}, *MESSAGES, {"text": "x"}], {}, {}, "a.jsonl: line 4: it must be"),
        ([{"text": "x"}, *MESSAGES], {}, {}, "line 2 has the column messages, and the first row"),
        ([PAIR_FORMS["explicit"]], {}, {}, "give `loss: {dpo: {}}`"),
        ([{"input_ids": [1, 2]}], {}, {}, "for data.tensors"),
        ([{"instruction": "Sky?", "output": "Blue"}], {}, {}, "Alpaca's; write each row as"),
        ([{"messages": [*SKY, BLUE[0] | {"train": False}]}], {}, {}, "a `weight` of 0 or 1"),
        (MESSAGES, DPO, {}, "loss.dpo needs `chosen` and `rejected`"),
        ([{"q": "Sky?", "chosen": "Blue", "rejected": "Green"}], DPO, {}, "{prompt: NAME}"),
        ([PAIR_FORMS["explicit"], {"chosen": BLUE}], DPO, {}, "line 2: it has no `rejected`"),
        ([{"prompt": SKY, "chosen": BLUE, "rejected": [{}]}], DPO, {}, "message 1 of `rejected`"),
        ([{"prompt": SKY, "chosen": SKY, "rejected": BLUE}], DPO, {}, "`chosen` has no assistant"),
        ([{"prompt": 3, "chosen": "a", "rejected": "b"}], DPO, {}, "not int and str"),
        ([{"prompt": "a", "completion": "b", "label": False}], {}, {}, '`allow_unused: ["label"]`'),
        ([{"messages": "[{'role': 'user'}\n {'role': 'x'}]"}], {}, {}, "write the list as JSON"),
        (MESSAGES, {}, {"columns": {"messages": "chat"}}, "has no column chat, but messages"),
        (MESSAGES, {}, {"columns": {"chosen": "messages"}}, "give `loss: {dpo: {}}`"),
        (MESSAGES, {}, {"columns": {"label": "messages"}}, "has no column text"),
        (
            MESSAGES,
            {},
            {"columns": {"system": "sys"}},
            "columns.system names sys, which no row has",
        ),
        (
            [{"text": "x", "q": "y"}],
            {},
            {"columns": {"prompt": "q"}},
            "columns.prompt has no effect",
        ),
        (MESSAGES, {}, {"chat_template_kwargs": {"mod": 1}}, "`mod`, which is no variable"),
        (MESSAGES, {}, {"chat_template": "chatml"}, "no chat template named 'chatml'"),
        ([{"text": "x"}], {}, {"chat_template": "{{ 1 }}"}, "data.chat_template has no effect"),
        (MESSAGES, {"sweep": {"data.tokenizer": ["a"]}}, {}, "give each value a job of its own"),
        ([{"text": "x", "label": 1}], {}, {"packing": True}, "packing is not for a classifier"),
    ],
)
def test_a_refusal_names_the_row_and_the_fix(tmp_path, tokenizer, rows, job, fields, words):
    with pytest.raises(PreparationError) as refusal:
        prepare_rows(tmp_path, rows, job, **fields)
    assert words in str(refusal.value)
