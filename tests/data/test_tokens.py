import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from lit_align._core.errors import UserError
from tests import tiny
from tests.data.helpers import bot, row, scored, system, tokenizer, train, user

END = "<|im_end|>"
THINK = tiny.CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
ERASES = THINK.replace("m.content", "m.content.split('</think>')[-1]")
TOOLS = tiny.CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
).replace("{% for m in", "{{ tools | tojson }}{% for m in")
# The last turn is written differently from the same turn with more after it.
UNSTABLE = TOOLS.replace("{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}~{% endif %}{{ m.content }}")
NO_EMPTY_TURN = "{% for m in messages if not (m.content or m.tool_calls) %}{{ raise_exception('Empty') }}{% endfor %}"


def merging(adds="$A", **special):
    """Like real tokenizers, it joins a space to the word after it."""
    tokens = ["<s>", "</s>", "Ġw", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("Ġ", "w")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    core.add_special_tokens(tokens[:2])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", **special)


def whole(row, side=0):
    return [*row.prompt.ids, *row.replies[side].ids]


@settings(max_examples=30)
@given(st.lists(st.text(st.sampled_from("aé😀 \n<"), max_size=5), min_size=3, max_size=3))
def test_chat_ids_equal_the_templates_and_only_the_reply_is_scored(texts):
    prompt, reply = [system("S"), user(texts[0]), bot(texts[1]), user("Q")], [bot(texts[2])]
    prepared = train([row(prompt, reply, False)])[0]
    assert whole(prepared) == tokenizer().apply_chat_template(prompt + reply)["input_ids"]
    assert scored(prepared.reply) == [texts[2] + END]


@pytest.mark.parametrize(
    ("adds", "special", "start"),
    [
        ("$A", {}, ""),
        ("$A", {"pad_token": "</s>", "bos_token": "<s>"}, ""),
        ("<s> $A", {"bos_token": "<s>"}, "<s>"),
        ("<s> $A </s>", {"bos_token": "<s>"}, "<s>"),
    ],
)
def test_a_plain_row_has_one_start_at_most_and_one_end(adds, special, start):
    tok = merging(adds, **special)
    split = train([row("Q", "A"), row(start + "Q", "A</s>")], tok=tok)
    for prepared in split:
        assert tok.decode(prepared.prompt.ids) == start + "Q"
        assert scored(prepared.reply, tok) == ["A</s>"]


@pytest.mark.parametrize(
    ("ending", "expected"), [("</s>", "A</s>"), ("</s>\n", "A</s>"), ("\n", "A\n</s>"), ("<s></s>", "A<s></s>")]
)
def test_a_chat_row_has_one_start_and_one_end(ending, expected):
    template = (
        "<s>{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else '" + ending + "' }}{% endfor %}"
    )
    tok = merging("<s> $A", bos_token="<s>", chat_template=template)
    prepared = train([row()], tok=tok)[0]
    assert tok.decode(prepared.prompt.ids) == "<s>Q:"
    assert scored(prepared.reply, tok) == [expected]


def test_an_end_of_text_after_the_end_of_the_turn_is_not_scored():
    tok = tiny.tokenizer(tiny.CHATML + "{% if not add_generation_prompt %}<pad>{% endif %}")
    tok.eos_token = "<pad>"
    assert scored(train([row()], tok=tok)[0].reply) == ["A" + END]


def test_a_prompt_that_ends_in_a_space_loses_no_reply_text():
    tok = merging()
    rows = [{"prompt": p, "chosen": "world", "rejected": "earth"} for p in ("Hello ", "Hello:")]
    split = train(rows, tok=tok, paired=True)
    assert tok.decode(split[0].prompt.ids) == "Hello"
    assert [scored(side, tok) for side in split[0].replies] == [[" world</s>"], [" earth</s>"]]
    assert whole(split[0]) == tok.encode("Hello world</s>")
    assert split.read_report["flags"] == {"boundary moved": 1}


def test_a_prompt_swallowed_by_the_first_token_still_has_a_token():
    tok = merging()
    tok.add_tokens(["QA"])
    prepared = train([row("Q", "A")], tok=tok)[0]
    assert tok.decode(prepared.prompt.ids) == "</s>"
    assert scored(prepared.reply, tok) == ["QA</s>"]


@pytest.mark.parametrize(
    ("template", "reply", "expected", "flags"),
    [
        (THINK, "Four", "\n</think>\n\nFour", {"opening differs": 1}),
        (THINK, "<table>", "\n</think>\n\n<table>", {"opening differs": 1}),
        (THINK, "hm</think>Four", "hm</think>Four", {}),
        (THINK, "<think>\nhm</think>Four", "hm</think>Four", {}),
        (ERASES, "<think>\nhm</think>Four", "hm</think>Four", {"reply restored": 1}),
    ],
)
def test_reasoning_templates_lose_no_reply_text(template, reply, expected, flags):
    split = train([row("Q", reply)], tok=tokenizer(template))
    assert scored(split[0].reply) == [expected + END]
    assert tokenizer().decode(whole(split[0])).endswith(f"assistant\n<think>\n{expected}{END}\n")
    assert split.read_report["flags"] == flags


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_TOOLS = row([user("Q")], [bot(None, tool_calls=[CALL]), {"role": "tool", "content": "2"}, bot("Two")])


def test_a_template_that_rewrites_earlier_turns_gives_a_row_for_each():
    split = train([WITH_TOOLS | {"tools": [{"name": "add"}]}], tok=tokenizer(UNSTABLE))
    expected = [['~{"name": "add", "arguments": {"a": 1}}' + END], ["~Two" + END]]
    assert [scored(split[at].reply) for at in range(len(split))] == expected


@pytest.mark.parametrize("template", [TOOLS, NO_EMPTY_TURN + TOOLS])
def test_only_the_assistants_turns_are_scored(template):
    tok, tools = tokenizer(template), [{"name": "add"}]
    prepared = train([WITH_TOOLS | {"tools": tools}], tok=tok)[0]
    turns = [user("Q"), bot("", tool_calls=[CALL]), *WITH_TOOLS["completion"][1:]]
    assert whole(prepared) == tok.apply_chat_template(turns, tools=tools)["input_ids"]
    assert scored(prepared.reply) == ['{"name": "add", "arguments": {"a": 1}}' + END, "Two" + END]


def test_a_template_that_would_lose_tool_calls_or_refuses_a_row_is_an_error():
    with pytest.raises(UserError, match="data.train:1: .*leaves out tool calls"):
        train([WITH_TOOLS])
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}" + tiny.CHATML
    with pytest.raises(UserError, match="data.train:2: .*No system turn"):
        train([row(), row([system("S"), user("Q")])], tok=tokenizer(strict))


def test_a_tokenizer_without_offsets():
    tok = ByT5Tokenizer(chat_template=tiny.CHATML.replace(END + "\n", "</s>"))
    for rule in "chat", "plain":
        assert scored(train([row("Q", "Thé")], tok=tok, chat_format=rule)[0].reply, tok) == ["Thé</s>"]


def test_truncation_set_on_the_tokenizer_is_neither_used_nor_changed():
    tok = tiny.tokenizer(None)
    tok.backend_tokenizer.enable_truncation(3)
    assert scored(train([row("Q", "Answer")], tok=tok)[0].reply) == ["Answer" + END]
    assert tok.backend_tokenizer.truncation["max_length"] == 3


def test_without_a_limit_of_the_users_no_row_is_cut():
    split = train([row("p" * length, "ab") for length in (7, 8)], chat_format="plain", max_positions=10)
    assert [scored(kept.reply) for kept in split] == [["ab" + END]]
    assert split.read_report["dropped"] == {"too long for the model": {"desirable": 1}}


def test_prompts_around_the_limit_are_cut_or_dropped_and_counted():
    rows = [row("p" * length, "ab", label) for length in (7, 8, 9, 10, 11) for label in (True, False)]
    split = train(rows, chat_format="plain", max_length=10)
    assert [scored(split[i].reply) for i in (0, 2, 4)] == [["ab" + END], ["ab"], ["a"]]
    assert split.tokens.tolist() == [10] * 6
    assert split.read_report["cut"] == {"reply cut": {"desirable": 2, "undesirable": 2}}
    assert split.read_report["dropped"] == {"prompt too long": {"desirable": 2, "undesirable": 2}}


@pytest.mark.parametrize(("limit", "exchanges", "ends"), [(900, 5, True), (620, 2, True), (200, 0, False)])
def test_a_long_chat_loses_its_oldest_turns_first(limit, exchanges, ends):
    history = [turn for i in range(5) for turn in (user(f"question {i}"), bot("a"))]
    prompt = [system("S"), *history, user("last")]
    split = train([{"prompt": prompt, "chosen": "c" * 5, "rejected": "r" * 500}], paired=True, max_length=limit)
    kept = [system("S"), *history[10 - 2 * exchanges :], user("last")]
    assert (
        split[0].prompt.ids.tolist() == tokenizer().apply_chat_template(kept, add_generation_prompt=True)["input_ids"]
    )
    long = "r" * 500 + END if ends else "r" * (limit - len(split[0].prompt))
    assert [scored(side) for side in split[0].replies] == [["ccccc" + END * ends], [long]]
    assert split.example(0).prompt == prompt
    assert list(split.read_report["cut"]) == {5: [], 2: ["oldest turns removed"], 0: ["reply cut"]}[exchanges]


def test_a_pair_that_differs_only_beyond_the_limit_is_dropped():
    with pytest.raises(UserError, match="replies equal once cut.*max_length"):
        train([{"prompt": "Q", "chosen": "same a", "rejected": "same b"}], chat_format="plain", max_length=5)


def test_empty_texts_are_counted():
    split = train([row(" ", "A"), row("Q", "", False)])
    assert scored(split[0].reply) == [END]
    assert split.read_report["dropped"] == {"empty prompt": {"desirable": 1}}
    assert split.read_report["flags"] == {"empty reply": 1}
