"""`lockstep.write_chat` honours or refuses each form of a conversation, under any template.

The templates here are small ones with the traits of real ones, which chat_real_test.py uses.
"""

import json

import pytest
import tokenizers
from chat_rigs import (
    ARGUMENTS,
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

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def turns(turn, before="", after="{% if add_generation_prompt %}<assistant>:{% endif %}"):
    """A template that prints `turn` for each message `m`."""
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + after


def with_calls(arguments, content="{{ m.content or '' }}"):
    calls = "{% for c in m.tool_calls %}<call>{{ c.function.name }} ARGUMENTS</call>{% endfor %}"
    return turns(
        "<{{ m.role }}>:" + content + calls.replace("ARGUMENTS", arguments) + "<end>",
        before="{% if tools is not none %}<tools>{{ tools | tojson }}{% endif %}",
    )


TURN = "<{{ m.role }}>:{{ m.content | trim }}<end>"
PLAIN = turns(TURN)
CALLS_AS_JSON = with_calls("{{ c.function.arguments | tojson }}")
CALLS_AS_STRINGS = with_calls("{{ '' + c.function.arguments }}")
# Like Qwen 3, it prints a thought only after the user's last turn, and there even an empty one.
THOUGHT = """
{%- set is_late = 'user' not in messages[loop.index:] | map(attribute='role') -%}
{%- set inline = m.content.split('</think>') -%}
{%- set thought = m.reasoning_content or (inline[0][7:] if inline[1:] else '') -%}
<{{ m.role }}>:{% if m.role == 'assistant' and is_late %}<think>{{ thought }}</think>{% endif -%}
{{ inline[-1] }}<end>"""
FORGETS_THOUGHTS = turns(
    THOUGHT,
    after="{% if add_generation_prompt %}<assistant>:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
)
OPENING = "{% if add_generation_prompt %}<assistant>:<think>{% endif %}"
# Like DeepSeek-R1, it opens a thought in the prompt and cuts the thought out of every answer.
CUTS_THOUGHTS = turns("<{{ m.role }}>:{{ m.content.split('</think>')[-1] }}<end>", after=OPENING)
# Like Mistral, it has no header, and prints the tools and the system's text before a late question.
MOVES_TOOLS = turns(
    "{% if m.role == 'user' %}"
    "{% if tools and m == (messages | selectattr('role', 'eq', 'user') | list)[-1] %}"
    "[TOOLS]{{ tools | tojson }}{% endif %}[ASK]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
    "{{ m.content }}[/ASK]{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}",
    after="",
)
MARKED = turns(
    "<{{ m.role }}>{% if m.role == 'assistant' %}\n  {% generation %}\n:{{ m.content }}<end>"
    "{%- endgeneration %}\n{% else %}:{{ m.content }}<end>{% endif %}."
)
TWO = [user("One?"), assistant("<b>1</b>"), user("Two?"), assistant("2.")]
ONE = TWO[2:]
TWO_TARGETS = ["<b>1</b><end>", "2.<end>"]


def check(folder, template, record, want, same_as=None, **options):
    """Checks the targets, and that the ids are Transformers' for the record or for `same_as`."""
    tokenizer = byte_tokenizer(template)
    ids, labels = write(folder, tokenizer, record, **options)
    assert ids == transformers_ids(tokenizer, **(same_as or record))
    assert targets(tokenizer, labels) == want


@pytest.mark.parametrize(
    ("template", "want"),
    [
        pytest.param(PLAIN, TWO_TARGETS, id="plain"),
        pytest.param(
            FORGETS_THOUGHTS, ["<b>1</b><end>", "<think></think>2.<end>"], id="forgets thoughts"
        ),
        pytest.param(CUTS_THOUGHTS, TWO_TARGETS, id="opens a thought"),
        pytest.param(
            turns(THOUGHT, after=OPENING), ["<b>1</b><end>", "</think>2.<end>"], id="does both"
        ),
        pytest.param(MOVES_TOOLS, [" <b>1</b></s>", " 2.</s>"], id="no header"),
        pytest.param(
            turns(TURN, after="{{ '<assistant>:' if add_generation_prompt else eos_token }}"),
            ["<b>1</b><end>", "2.<end></s>"],
            id="ends the text",
        ),
        pytest.param(
            PLAIN.replace(
                "<end>", "{{ '<stop>' if loop.last and m.role == 'assistant' else '<end>' }}"
            ),
            ["<b>1</b><end>", "2.<stop>"],
            id="has two ends",
        ),
        pytest.param(turns(TURN, after=""), TWO_TARGETS, id="never prompts"),
        pytest.param(turns(TURN, after="<assistant>:"), TWO_TARGETS, id="always prompts"),
        pytest.param(
            turns(TURN, before="{{ messages | length }} turns"), TWO_TARGETS, id="counts turns"
        ),
        pytest.param(
            turns("<{{ m.role }}>:{{ m.content | tojson(ensure_ascii=True) }}<end>", after=OPENING),
            ['"<b>1</b>"<end>', '"2."<end>'],
            id="escapes",
        ),
    ],
)
def test_each_answer_is_a_target_from_its_header_through_its_end(tmp_path, template, want):
    check(tmp_path, template, {"messages": TWO}, want)


@pytest.mark.parametrize("text", ["", "?", "assistant", "<assistant>:", "<end>", " é🙂 ", "same"])
def test_an_answer_is_found_by_its_place_and_not_by_its_words(tmp_path, text):
    messages = [user(text), assistant(text), user(text), assistant(text), user(text)]
    check(tmp_path, FORGETS_THOUGHTS, {"messages": messages}, [text + "<end>"] * 2)


def test_tools_that_move_to_the_last_question_are_no_target(tmp_path):
    want = [" <b>1</b></s>", " 2.</s>"]
    check(tmp_path, MOVES_TOOLS, {"messages": TWO, "tools": TOOLS}, want)
    # The template compares messages, so a probe of one question changes the text at the other.
    repeated = [*TWO[:2], TWO[0], TWO[3], user("Three?"), assistant("3")]
    check(tmp_path, MOVES_TOOLS, {"messages": repeated, "tools": TOOLS}, [*want, " 3</s>"])
    check(tmp_path, MOVES_TOOLS, {"messages": repeated[:4], "tools": TOOLS}, want)


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning", "content"])
def test_the_last_thought_is_a_target_and_a_forgotten_one_is_warned_of(tmp_path, key):
    def chat(key):
        first, last = (
            assistant(f"<think>Hm {text}</think>{text}")
            if key == "content"
            else assistant(text, **{key: f"Hm {text}"})
            for text in "12"
        )
        return {"messages": [user("One?"), first, user("Two?"), last]}

    want = ["1<end>", "<think>Hm 2</think>2<end>"]
    with pytest.warns(UserWarning, match="line 1: .* leaves out the thoughts of earlier answers"):
        check(tmp_path, FORGETS_THOUGHTS, chat(key), want, chat("reasoning_content"))


def test_a_thought_that_the_template_always_cuts_out_is_warned_of(tmp_path):
    messages = [user("One?"), assistant("<think>Hm</think>1")]
    with pytest.warns(UserWarning, match="cuts the thought out of the `content` of every answer"):
        check(tmp_path, CUTS_THOUGHTS, {"messages": messages}, ["1<end>"])


def test_a_thought_need_not_be_between_tags(tmp_path):
    record = {"messages": [user("One?"), assistant("Thought: Hm. Final: 1")]}
    opens = turns(TURN, after=OPENING.replace("<think>", "Thought:"))
    check(tmp_path, opens, record, [" Hm. Final: 1<end>"])
    with pytest.warns(UserWarning, match="cuts the thought out"):
        check(tmp_path, opens.replace(" | trim", ".split('Final:')[-1]"), record, [" 1<end>"])


def test_variables_reach_the_template_and_a_lines_own_come_first(tmp_path):
    off = {"enable_thinking": False}
    same_as = {"messages": ONE} | off
    for record, options in [
        ({"chat_template_kwargs": off}, {}),
        ({"chat_template_kwargs": json.dumps(off)}, {}),
        ({}, {"chat_template_kwargs": off}),
        ({"chat_template_kwargs": off}, {"chat_template_kwargs": {"enable_thinking": True}}),
    ]:
        record |= {"messages": ONE}
        check(tmp_path, FORGETS_THOUGHTS, record, ["2.<end>"], same_as, **options)


CALL_TARGETS = [f"<call>weather {ARGUMENTS_TEXT}</call><end>", "Dry.<end>"]


def tool_chat(calls, content=None, result="No rain", tools=TOOLS):
    turn = assistant(content, tool_calls=calls)
    return {"messages": [user("Rain?"), turn, reply(result), assistant("Dry.")], "tools": tools}


@pytest.mark.parametrize(
    "record",
    [
        tool_chat([call()]),
        tool_chat([call()], tools=json.dumps(TOOLS)),
        tool_chat([call('{"city":"Z\\u00fcrich","days":2}')]),
        tool_chat(json.dumps([call()])),
        tool_chat([{"name": "weather", "arguments": ARGUMENTS}]),
        tool_chat([call()], content=""),
        tool_chat([call()], result=parts("No ", "rain")),
        tool_chat([call()], content=[{"type": "output_text", "text": "", "annotations": []}]),
        tool_chat([call()], tools=None) | {"chat_template_kwargs": {"tools": TOOLS}},
        {
            "conversations": [
                {"from": "human", "value": "Rain?"},
                {"from": "function_call", "value": json.dumps(call()["function"])},
                {"from": "observation", "value": "No rain"},
                {"from": "gpt", "value": "Dry."},
            ],
            "tools": json.dumps(TOOLS),
        },
    ],
)
def test_every_form_of_a_call_gives_the_same_row(tmp_path, record):
    check(tmp_path, CALLS_AS_JSON, record, CALL_TARGETS, tool_chat([call()]))


def test_empty_arguments_are_an_empty_object_and_broken_ones_get_a_warning(tmp_path):
    want = ["<call>weather {}</call><end>", "Dry.<end>"]
    check(tmp_path, CALLS_AS_STRINGS, tool_chat([call("")]), want, tool_chat([call("{}")]))
    with pytest.warns(UserWarning, match="`arguments` of a call are not valid JSON"):
        write(tmp_path, byte_tokenizer(CALLS_AS_STRINGS), tool_chat([call('{"city": "Os')]))


def test_a_missing_value_of_pandas_is_no_content(tmp_path):
    tokenizer = byte_tokenizer(CALLS_AS_JSON)
    with pytest.raises(ValueError, match="message 2 has no content"):
        write(tmp_path, tokenizer, {"messages": [user("1+1?"), assistant(float("nan"))]})
    with pytest.raises(ValueError, match="two strings or two lists of messages, not str and int"):
        write(tmp_path, tokenizer, {"prompt": "2+2=", "completion": 4})


def test_a_call_is_given_in_the_form_that_the_template_reads(tmp_path):
    check(
        tmp_path, CALLS_AS_STRINGS, tool_chat([call()]), CALL_TARGETS,
        tool_chat([call(ARGUMENTS_TEXT)]),
    )  # fmt: skip
    want = ['<call>weather {"a":1}</call><end>', "Dry.<end>"]
    check(tmp_path, CALLS_AS_STRINGS, tool_chat([call('{"a":1}')]), want)
    prints_none = with_calls("{{ c.function.arguments | tojson }}", content="{{ m.content }}")
    check(tmp_path, prints_none, tool_chat([call()]), CALL_TARGETS, tool_chat([call()], ""))
    needs_none = CALLS_AS_JSON.replace("in m.tool_calls", "in m.tool_calls if m.content is none")
    check(tmp_path, needs_none, tool_chat([call()], ""), CALL_TARGETS, tool_chat([call()]))
    needs_text = with_calls("{{ c.function.arguments | tojson }}", "{{ '' + (m.content or '') }}")
    same_as = tool_chat([call()], result='{"rain": false}')
    check(tmp_path, needs_text, tool_chat([call()], result={"rain": False}), CALL_TARGETS, same_as)


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content | trim }}",
        "{{ '' + m.content }}",
        "{{ m.content if m.content is string }}",
        "{{ m.content if m.content is string else m.content[0].text }}",
        "{{ m.content if m.content is string else m.content | tojson }}",
    ],
)
def test_parts_are_joined_for_a_template_that_cannot_print_them(tmp_path, content):
    record = {"messages": [user(parts("Tw", "o?")), assistant(parts("2", "."))]}
    template = PLAIN.replace("{{ m.content | trim }}", content)
    check(tmp_path, template, record, ["2.<end>"], {"messages": ONE})


def test_parts_are_kept_or_made_for_a_template_that_prints_them(tmp_path):
    template = PLAIN.replace("m.content | trim", "m.content | map(attribute='text') | join('+')")
    record = {"messages": [user(parts("Two?")), assistant(parts("1", "1"))]}
    check(tmp_path, template, record, ["1+1<end>"])
    same_as = {"messages": [user(parts("Two?")), assistant(parts("2."))]}
    check(tmp_path, template, {"messages": ONE}, ["2.<end>"], same_as)


@pytest.mark.parametrize("template", [PLAIN, CUTS_THOUGHTS, MARKED])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [TWO[0], TWO[1] | {"weight": 0}, TWO[2], TWO[3] | {"weight": 1}]},
        {"prompt": TWO[:3], "completion": TWO[3:]},
        {
            "conversations": [
                {"from": ("human", "gpt")[i % 2], "value": turn["content"], "weight": i // 3 * 1.0}
                for i, turn in enumerate(TWO)
            ]
        },
    ],
)
def test_an_answer_of_weight_0_or_in_the_prompt_is_no_target(tmp_path, template, record):
    want = [":2.<end>" if template is MARKED else "2.<end>"]
    check(tmp_path, template, record, want, {"messages": TWO})


@pytest.mark.parametrize("completion", [" blue.", " blue.</s>"])
def test_a_prompt_and_completion_of_strings_get_no_template(tmp_path, completion):
    tokenizer = byte_tokenizer(None)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    ids, labels = write(tmp_path, tokenizer, {"prompt": "It is", "completion": completion})
    assert tokenizer.decode(ids) == "<s>It is blue.</s>"
    assert targets(tokenizer, labels) == [" blue.</s>"]


def test_a_system_key_is_the_first_message_and_nulls_are_absent(tmp_path):
    same_as = {"messages": [message("system", "Count."), *ONE]}
    check(tmp_path, PLAIN, {"system": "Count.", "messages": ONE}, ["2.<end>"], same_as)
    nulls = {"tool_calls": None, "name": None, "refusal": None, "annotations": []}
    record = {"messages": [turn | nulls for turn in ONE], "tools": [], "documents": None}
    check(tmp_path, CALLS_AS_JSON, record, ["2.<end>"], {"messages": ONE})


def test_a_developer_and_names_reach_a_template_that_prints_them(tmp_path):
    template = turns("<{{ m.role }}>{{ ' ' + m.name if m.name }}:{{ m.content }}<end>")
    messages = [message("developer", "Count."), user("Two?", name="Al"), assistant("2", name="Bo")]
    check(tmp_path, template, {"messages": messages}, ["2<end>"])


def test_a_template_is_chosen_by_its_name_or_by_the_tools(tmp_path):
    documents = [{"title": "Numbers", "text": "Two follows one."}]
    rag = turns(TURN, before="{% for d in documents %}{{ d.title }}: {{ d.text }}{% endfor %}")
    named = {"default": PLAIN, "tool_use": CALLS_AS_JSON, "rag": rag}
    check(tmp_path, named, {"messages": ONE}, ["2.<end>"])
    check(tmp_path, named, tool_chat([call()]), CALL_TARGETS)
    record = {"messages": ONE, "documents": documents}
    for choice in ("rag", rag):
        same_as = record | {"chat_template": "rag"}
        check(tmp_path, named, record, ["2.<end>"], same_as, chat_template=choice)
    with pytest.raises(ValueError, match=r"no chat template named 'tools'.*'rag', 'tool_use'"):
        write(tmp_path, byte_tokenizer(named), record, chat_template="tools")
    with pytest.raises(ValueError, match="leaves out `url` of `documents`"):
        write(
            tmp_path,
            byte_tokenizer(rag),
            {"messages": ONE, "documents": [documents[0] | {"url": "here"}]},
        )


def test_the_templates_own_marks_decide_as_in_transformers(tmp_path):
    tokenizer = byte_tokenizer(MARKED)
    messages = [assistant("Hello."), *TWO]
    _, labels = write(tmp_path, tokenizer, {"messages": messages})
    assert labels == transformers_labels(tokenizer, messages)
    assert targets(tokenizer, labels) == [":Hello.<end>", ":<b>1</b><end>", ":2.<end>"]
    record = {"prompt": messages[:2], "completion": messages[2:3]}
    check(tmp_path, MARKED, record, [":<b>1</b><end>"], {"messages": messages[:3]})


def test_marks_hold_in_a_macro_and_a_forgotten_one_is_warned_of(tmp_path):
    macro = "{% macro say(m) %}<assistant>:{% generation %}{{ m.content }}<end>{% endgeneration %}"
    turn = "{% if m.role == 'assistant' %}{{ say(m) }}{% else %}" + TURN + "{% endif %}"
    template = turns(turn, before=macro + "{% endmacro %}")
    check(tmp_path, template, {"messages": TWO}, TWO_TARGETS)
    only_last = template.replace("m.role == 'assistant'", "m.role == 'assistant' and loop.last")
    with pytest.warns(UserWarning, match="`generation` marks leave out an answer"):
        check(tmp_path, only_last, {"messages": TWO}, TWO_TARGETS[1:])


def test_a_header_that_swallows_an_answers_first_space_is_no_target(tmp_path):
    header = tokenizers.AddedToken("<assistant>:", rstrip=True)
    tokenizer = byte_tokenizer(PLAIN.replace(" | trim", ""), added=[header])
    _, labels = write(tmp_path, tokenizer, {"messages": [user("Two?"), assistant(" 2.")]})
    assert targets(tokenizer, labels) == ["2.<end>"]


KNOWS_TWO_ROLES = turns("{% if m.role in ('user', 'assistant') %}" + TURN + "{% endif %}")
SWAPPED_REPLIES = [
    user("Rain?"),
    assistant(None, tool_calls=[call(call_id="a"), call(call_id="b")]),
    reply("No", "b"),
    reply("Yes", "a"),
    assistant("Both."),
]


def changed(**keys):
    """A record whose answer has these keys."""
    return {"messages": [ONE[0], ONE[1] | keys]}


@pytest.mark.parametrize(
    ("template", "record", "words"),
    [
        (PLAIN, {"messages": ONE, "tools": TOOLS}, "leaves out `tools`"),
        (PLAIN, {"messages": ONE, "documents": [{"text": "x"}]}, "out `text` of `documents`"),
        (PLAIN, changed(tool_calls=[call()]), "leaves out `tool_calls` of message 2"),
        (PLAIN, changed(name="Bo"), "leaves out `name` of message 2"),
        (PLAIN, changed(thinking="Hm"), "leaves out `thinking` of message 2"),
        (PLAIN, changed(train=False), "leaves out `train` of message 2"),
        (PLAIN, changed(content=[parts("2")[0] | {"mask": 0}]), "give the content as a string"),
        (PLAIN, changed(content={"text": "2"}), "`content` of message 2 as a Python value"),
        (PLAIN.replace("| trim", "[:2]"), {"messages": ONE}, "`content` of message 1"),
        (PLAIN.replace("messages", "messages[-2:]"), {"messages": TWO}, "`content` of message 1"),
        (KNOWS_TWO_ROLES, {"messages": [message("developer", "x"), *ONE]}, "role as 'system'"),
        (KNOWS_TWO_ROLES, {"messages": [reply("x"), *ONE]}, "message 1, whose role is 'tool'"),
        (MOVES_TOOLS, {"messages": [message("system", "x"), *ONE]}, "whose role is 'system'"),
        (with_calls(""), tool_chat([call()]), "leaves out `tool_calls` of message 2"),
        (
            CALLS_AS_JSON.replace("tools | tojson", "tools[0] | tojson"),
            {"messages": ONE, "tools": TOOLS * 2},
            "leaves out `tools`",
        ),
        (CALLS_AS_JSON, {"messages": SWAPPED_REPLIES}, "out `tool_call_id` of message 3"),
        (CALLS_AS_JSON, tool_chat([call("{city")]), "quotes the `arguments` of message 2"),
        (PLAIN, {"messages": ONE, "chat_template_kwargs": {"mood": 1}}, "`mood`, which is no"),
        (PLAIN, {"messages": ONE, "chat_template_kwargs": {"tokenize": 1}}, "`tokenize`, which"),
        (FORGETS_THOUGHTS, {"messages": ONE, "enable_thinking": False}, "move it into `chat_t"),
        (PLAIN, changed(weight=0.5), "message 2 has the `weight` 0.5; give 0 or 1"),
        (PLAIN, changed(weight=0), "it has no assistant's answer"),
        (PLAIN, {"messages": [user("x", weight=1), ONE[1]]}, "`weight` 1, but is not an answer"),
        (PLAIN, changed(role="model"), "'model'; write 'assistant'"),
        (PLAIN, changed(role="asistant"), "'asistant'; write 'assistant'"),
        (PLAIN, changed(function_call={"name": "f"}), "write it as `tool_calls`"),
        (PLAIN, changed(content=[{"type": "image_url"}]), "a part of type 'image_url'"),
        (PLAIN, changed(content="\ud83d"), "half of a surrogate pair"),
        (PLAIN, {"messages": ONE, "tools": "[{"}, "`tools` is not valid JSON"),
        (PLAIN, {"messages": ONE, "tool": TOOLS}, "did you mean `tools`"),
        (PLAIN, {"messages": ONE, "functions": TOOLS}, "it has `functions`"),
        (PLAIN, {"messages": ONE, "images": ["a.png"]}, "it has `images`"),
        (PLAIN, {"messages": ONE, "conversations": ONE}, "both `messages` and `conversations`"),
        (PLAIN, {"prompt": ONE[:1], "completion": ONE[1:], "label": False}, "it has `label`"),
        (PLAIN, {"prompt": ONE[:1], "chosen": ONE[1:]}, "it has `prompt`, `chosen`"),
        (PLAIN, {"prompt": "a", "completion": "b", "tools": TOOLS}, "strings get no template"),
        (PLAIN, {"prompt": "a", "completion": ONE[1:]}, "two strings or two lists of messages"),
        (PLAIN.replace("messages", "messages[::-1]"), {"messages": TWO}, "mixes message 2 with"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_what_would_be_lost_is_refused_by_name(tmp_path, template, record, words):
    with pytest.raises(ValueError, match=f"line 1: .*{words}"):
        write(tmp_path, byte_tokenizer(template), record)


def test_keys_may_be_allowed_to_go_unused(tmp_path):
    record = changed(name="Bo", thinking="Hm") | {"tools": TOOLS, "label": 1, "id": 7}
    record["chat_template_kwargs"] = {"mood": 1}
    allowed = ["name", "thinking", "tools", "label", "id", "mood"]
    check(tmp_path, PLAIN, record, ["2.<end>"], {"messages": ONE}, allow_unused=allowed)
    with pytest.raises(ValueError, match=r"`name` of message 2;.*allow_unused=\['name'\]"):
        write(tmp_path, byte_tokenizer(PLAIN), record, allow_unused=allowed[1:])


@pytest.mark.parametrize(
    ("template", "record", "want", "words"),
    [
        (PLAIN, {"messages": ONE, "id": 7}, "2.<end>", "the key `id` is not used"),
        (PLAIN, {"messages": ONE, "prompt": "Two?"}, "2.<end>", "the key `prompt` is not used"),
        (PLAIN, {"messages": [message("note", "x"), *ONE]}, "2.<end>", "the role 'note' are not"),
        (PLAIN, {"messages": TWO[1:]}, "2.<end>", "opens a conversation has no prompt"),
        (PLAIN.replace("<end>", ""), {"messages": ONE}, "2.", "does not learn to stop"),
    ],
)
def test_a_warning_is_given_once_for_all_its_lines(tmp_path, template, record, want, words):
    tokenizer = byte_tokenizer(template)
    with pytest.warns(UserWarning, match=f"line 1 and 2 more: .*{words}") as caught:
        ids, labels = write(tmp_path, tokenizer, record, record, record)
    assert len(caught) == 1
    assert ids == transformers_ids(tokenizer, record["messages"])
    assert targets(tokenizer, labels) == [want]
