"""`lockstep.write_chat` under the chat templates of real models, which the package TRL ships.

Beside most templates, TRL has a copy with `generation` marks. Where that prints the same text,
Transformers' mask for it is the oracle for the targets that Lockstep finds without marks.
"""

import subprocess
import sys

import pytest
import transformers
from chat_rigs import (
    ARGUMENTS_TEXT,
    TOOLS,
    assistant,
    byte_tokenizer,
    call,
    message,
    parts,
    reply,
    targets,
    transformers_ids,
    transformers_labels,
    user,
    write,
)

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error::UserWarning")]

TWO = [user("One?"), assistant("<b>1</b>"), user("Two?"), assistant("2.")]
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
R1_END = "<｜end▁of▁sentence｜>"
# The targets of TWO, with each answer's text as {}.
ANSWERS = {
    "deepseek_r1_distill": ["{}" + R1_END] * 2,
    "gemma": ["{}<end_of_turn>\n"] * 2,
    "gemma3": ["{}<end_of_turn>\n"] * 2,
    "gptoss": [f"<|channel|>final<|message|>{{}}<|{end}|>" for end in ("end", "return")],
    "llama3": ["{}<|eot_id|>"] * 2,
    "llama3_1": ["{}<|eot_id|>"] * 2,
    "llama3_1_v2": ["{}<|eot_id|>"] * 2,
    "llama3_2": ["{}<|eot_id|>"] * 2,
    "mistral": [" {}</s>"] * 2,
    "mistral_v3": ["{}</s>"] * 2,
    "mistral_medium_3_5": ["{}</s>"] * 2,
    "phi3_5": ["{}<|end|>\n", "{}<|end|>\n</s>"],
    "phi4": ["{}<|im_end|>"] * 2,
    "phi4_mini": ["{}<|end|>", "{}<|end|></s>"],
    "qwen2_5": ["{}<|im_end|>\n"] * 2,
    "qwen3": ["{}<|im_end|>\n", EMPTY_THOUGHT + "{}<|im_end|>\n"],
    "qwen3_thinking_2507": ["{}<|im_end|>\n", "\n</think>\n\n{}<|im_end|>\n"],
}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder, "trl==1.20.0"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return {path.stem: path.read_text() for path in folder.glob("trl/chat_templates/*.jinja")}


@pytest.mark.parametrize("name", ANSWERS)
def test_two_answers_in_each_form(tmp_path, templates, name):
    tokenizer = byte_tokenizer(templates[name])
    want = [
        form.format(turn["content"]) for form, turn in zip(ANSWERS[name], TWO[1::2], strict=True)
    ]
    sharegpt = [
        {"from": ("human", "gpt")[i % 2], "value": turn["content"]} for i, turn in enumerate(TWO)
    ]
    for record, answers in [
        ({"messages": TWO}, want),
        ({"conversations": sharegpt}, want),
        ({"messages": [turn | {"content": parts(turn["content"])} for turn in TWO]}, want),
        ({"messages": [TWO[0], TWO[1] | {"weight": 0}, *TWO[2:]]}, want[1:]),
        ({"prompt": TWO[:3], "completion": TWO[3:]}, want[1:]),
    ]:
        ids, labels = write(tmp_path, tokenizer, record)
        assert ids == transformers_ids(tokenizer, TWO)
        assert targets(tokenizer, labels) == answers


@pytest.mark.parametrize("name", sorted(set(ANSWERS) - {"llama3_1_v2"}))
def test_the_targets_are_those_of_the_marked_copy(tmp_path, templates, name):
    tokenizer, marked = (byte_tokenizer(templates[name + end]) for end in ("", "_training"))
    assert write(tmp_path, marked, {"messages": TWO})[1] == transformers_labels(marked, TWO)
    # The copies for reasoning models print other thoughts, unless the only answer has its own.
    thought = {"reasoning_content": "Hm."} if name.startswith("qwen3") else {}
    messages = [TWO[0], TWO[1] | thought] if thought else TWO
    ids, labels = write(tmp_path, tokenizer, {"messages": messages})
    assert ids == transformers_ids(marked, messages)
    assert labels == transformers_labels(marked, messages)


def tool_chat(arguments, content):
    turn = assistant(content, tool_calls=[call(**arguments)])
    return [user("Rain?"), turn, reply("No rain"), assistant("Dry."), *TWO[2:]]


QWEN_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS_TEXT}}}\n</tool_call>'
CALLS = {
    "gptoss": f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS_TEXT}<|call|>",
    "llama3_1": f'{{"name": "weather", "parameters": {ARGUMENTS_TEXT}}}<|eot_id|>',
    "llama3_2": f'{{"name": "weather", "parameters": {ARGUMENTS_TEXT}}}<|eot_id|>',
    "mistral_medium_3_5": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS_TEXT}</s>",
    "qwen2_5": QWEN_CALL + "<|im_end|>\n",
    "qwen3": QWEN_CALL + "<|im_end|>\n",
    "qwen3_thinking_2507": QWEN_CALL + "<|im_end|>\n",
}


@pytest.mark.parametrize("name", CALLS)
def test_tools_in_the_forms_of_trl_and_openai(tmp_path, templates, name):
    tokenizer = byte_tokenizer(templates[name])
    of_trl, of_openai = tool_chat({}, ""), tool_chat({"arguments": ARGUMENTS_TEXT}, None)
    want = [CALLS[name], ANSWERS[name][0].format("Dry."), ANSWERS[name][1].format("2.")]
    for messages in (of_trl, of_openai):
        ids, labels = write(tmp_path, tokenizer, {"messages": messages, "tools": TOOLS})
        assert ids == transformers_ids(tokenizer, of_trl, tools=TOOLS)
        assert targets(tokenizer, labels) == want


@pytest.mark.parametrize("name", sorted(ANSWERS.keys() - CALLS.keys()))
def test_tools_are_refused_where_the_template_ignores_them(tmp_path, templates, name):
    tokenizer = byte_tokenizer(templates[name])
    assert transformers_ids(tokenizer, TWO, tools=TOOLS) == transformers_ids(tokenizer, TWO)
    with pytest.raises(ValueError, match="leaves out `tools`"):
        write(tmp_path, tokenizer, {"messages": TWO, "tools": TOOLS})


@pytest.mark.parametrize(
    ("name", "key", "last"),
    [
        ("qwen3", "reasoning_content", "<think>\nHm.\n</think>\n\n2.<|im_end|>\n"),
        ("qwen3_thinking_2507", "reasoning_content", "Hm.\n</think>\n\n2.<|im_end|>\n"),
        (
            "gptoss",
            "thinking",
            "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>2.<|return|>",
        ),
    ],
)
def test_thoughts_under_either_key(tmp_path, templates, name, key, last):
    def chat(key):
        return [turn | {key: "Hm."} if turn["role"] == "assistant" else turn for turn in TWO]

    tokenizer = byte_tokenizer(templates[name])
    for given in ("reasoning_content", "thinking"):
        with pytest.warns(UserWarning, match="the thoughts of earlier answers"):
            ids, labels = write(tmp_path, tokenizer, {"messages": chat(given)})
        assert ids == transformers_ids(tokenizer, chat(key))
        assert targets(tokenizer, labels) == [ANSWERS[name][0].format("<b>1</b>"), last]


def test_deepseek_r1_cuts_thoughts_and_its_marked_copy_keeps_them(tmp_path, templates):
    record = {"messages": [user("One?"), assistant("<think>\nHm.</think>1")]}
    tokenizer = byte_tokenizer(templates["deepseek_r1_distill"])
    with pytest.warns(UserWarning, match="cuts the thought out"):
        assert targets(tokenizer, write(tmp_path, tokenizer, record)[1]) == ["1" + R1_END]
    keeping = templates["deepseek_r1_distill_training"]
    _, labels = write(tmp_path, tokenizer, record, chat_template=keeping)
    assert targets(tokenizer, labels) == ["Hm.</think>1" + R1_END]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "phi3_5", "phi4", "qwen2_5", "qwen3"])
def test_a_developer_is_refused_where_the_template_skips_it(tmp_path, templates, name):
    record = {"messages": [message("developer", "Count."), *TWO]}
    with pytest.raises(ValueError, match="whose role is 'developer'; write that role as 'system'"):
        write(tmp_path, byte_tokenizer(templates[name]), record)


def test_a_real_tokenizer(tmp_path, templates):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [message("system", "Be brief."), *TWO, user("More?"), assistant("\n  Grüezi 🙂")]
    ids, labels = write(tmp_path, tokenizer, {"messages": messages})
    assert ids == transformers_ids(tokenizer, messages)
    marked = templates["smollm2_training"]
    assert labels == transformers_labels(tokenizer, messages, chat_template=marked)
