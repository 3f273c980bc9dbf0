"""Real chat templates: every one that TRL ships, on a tokenizer that has their special tokens."""

import os
import random
import re
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest
import trl
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from lit_align._chat.control_tokens import ControlTokens
from lit_align._core.errors import UserError
from lit_align._data.formats.example import BadRow, Example
from lit_align._data.tokens.read_report import FLAGS
from lit_align._models.tokenizer import end_tokens, load_tokenizer
from tests import tiny
from tests.data.helpers import bot, encoder_of, system, user

TEMPLATES = {file.stem: file for file in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
CHATS = int(os.environ.get("TEMPLATE_CHATS", 5))  # random ones for each template
SPECIAL = r"<\|[\w|]+>|<\w+\|>|<｜[^<>\s]+｜>|<(?:start|end)_of_\w+>|</assistant>"
# By the start of a template's name: the tokens that end an assistant's turn, besides EOS.
ENDS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "(diffusion_gemma|gemma4)": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|> <|end|>",
    "(idefics|smolvlm)": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama": "<|eot_id|>",
    "(llava|mistral)": "",
    "muse": "<|eot|>",
    "phi(3|4_mini)": "<|end|>",
    "": "<|im_end|>",
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "High water.",
            "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}},
        },
    }
]


def byte_tokenizer(template=None, special=(), merges=(), **names):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted(special))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **{"eos_token": "</s>"} | names)


@cache
def real(name):
    """Like the real tokenizers, it joins two line ends, and a space to a word."""
    template = TEMPLATES[name].read_text()
    eos = {"cohere2": "<|END_OF_TURN_TOKEN|>"}.get(name.removesuffix("_training"), "</s>")
    merges = [("Ċ", "Ċ"), ("Ġ", "w")]
    return byte_tokenizer(template, set(re.findall(SPECIAL, template)), merges, bos_token="<s>", eos_token=eos)


@cache
def plain_encoder(tok):
    return encoder_of(tok)


def encode(tok, prompt, reply, tools=None, row=None, run=None):
    """The prompt's ids, the text of each run of scored tokens, and the flags."""
    encoder = encoder_of(tok, chat_template_kwargs=run) if run else plain_encoder(tok)
    tokens = encoder.fit(Example(prompt, (reply,), tools=tools, template_kwargs=row)).tokens
    runs = groupby(zip(*tokens.replies[0], strict=True), key=lambda token: token[1])
    return tokens.prompt, [tok.decode([id for id, _ in run]) for scored, run in runs if scored], tokens.flags


def calls(*ports, content=""):
    made = [
        {"type": "function", "id": f"call0000{i}", "function": {"name": "tide", "arguments": {"port": port}}}
        for i, port in enumerate(ports)
    ]
    return bot(content, tool_calls=made)


def result(text):
    return {"role": "tool", "name": "tide", "tool_call_id": "call00000", "content": text}


def random_chat(rng):
    """Every text is a word of its own, so that it can be looked for."""
    words = (f"w{number}x" for number in rng.sample(range(100, 1000), 40))

    def answer():
        how = rng.choice(["", "", "inline", "reasoning_content", "thinking"])
        if how == "inline":
            return bot(f"<think>\n{next(words)}\n</think>\n\n{next(words)}")
        return bot(next(words), **{how: next(words)} if how else {})

    prompt = [system(next(words))] * (rng.random() < 0.4) + [user(next(words))]
    prompt += [answer(), user(next(words))] * (rng.random() < 0.4)
    shape = rng.choice(["answer", "answer", "chat", "call", "calls", "call and answer", "after a call"])
    if shape == "after a call":
        prompt += [calls(next(words)), result(next(words))]
    reply = {
        "chat": [answer(), user(next(words)), answer()],
        "call": [calls(next(words))],
        "calls": [calls(next(words), next(words))],
        "call and answer": [calls(next(words)), result(next(words)), answer()],
    }.get(shape, [answer()])
    options = rng.choice([{}, {}, {"enable_thinking": False}, {"enable_thinking": True}])
    return prompt, reply, TOOLS if "call" in shape else None, options


def words_in(value):
    return set(re.findall(r"w\d{3}x", str(value)))


def generation_prompts(tok, name, prompt, tools, options):
    """As a server would make it. That sends a call's arguments and content in the form that the template reads."""
    if re.match("idefics|llava|smolvlm(?!_v2)", name):
        prompt = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in prompt]
    forms = [prompt]
    for turn in prompt:
        if "tool_calls" in turn and name.startswith("deepseek"):
            [call] = turn["tool_calls"]
            as_json = {"name": "tide", "arguments": str(call["function"]["arguments"]).replace("'", '"')}
            for function in call["function"], as_json:
                for content in "", None:
                    other = bot(content, tool_calls=[call | {"function": function}])
                    forms.append([other if each is turn else each for each in prompt])
    for form in forms:
        with suppress(TypeError, TemplateError):
            yield tok.apply_chat_template(form, tools=tools, add_generation_prompt=True, **options)["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_chat_is_scored_as_it_would_be_generated(name):
    tok, rng = real(name), random.Random(name)
    ends = (tok.eos_token, *next(ends for start, ends in ENDS.items() if re.match(start, name)).split())
    stops = tok.convert_ids_to_tokens(end_tokens(tok))
    assert set(stops) <= set(ends)
    for case in [([user("w001x")], [bot("w002x")], None, {}), *(random_chat(rng) for _ in range(CHATS))]:
        prompt, reply, tools, options = case
        try:
            ids, runs, flags = encode(tok, prompt, reply, tools, options)
        except BadRow as error:
            assert "model.chat_template" in str(error)
            assert tools or prompt[0]["role"] == "system", (case, error)
            continue
        assert flags <= FLAGS.keys()
        assert ids in (generation_prompts(tok, name, prompt, tools, options)), case
        assert words_in(prompt) <= words_in(tok.decode(ids)) or "text left out" in flags, case

        spoken = [turn for turn in reply if turn["role"] == "assistant"]
        assert len(runs) == len(spoken), (case, runs)
        for turn, run in zip(spoken, runs, strict=True):
            assert words_in([turn["content"], turn.get("tool_calls")]) <= words_in(run) <= words_in(turn), (case, runs)
            assert words_in(run) == words_in(turn) or "reasoning left out" in flags, (case, runs)
            end = next((end for end in ends if run.endswith(end)), "")
            assert end or "turn not ended" in flags, (case, runs)
            assert not any(stop in run.removesuffix(end) for stop in stops), (case, runs)
        assert runs[-1].endswith(tuple(stops)), (case, runs)


def test_the_runs_options_reach_the_template_and_a_rows_go_over_them():
    tok, off = real("qwen3"), {"enable_thinking": False}
    for run, row in (off, None), (None, off), ({"enable_thinking": True}, off):
        ids, runs, flags = encode(tok, [user("Q")], [bot("A")], row=row, run=run)
        assert tok.decode(ids).endswith("assistant\n<think>\n\n</think>\n\n")
        assert (runs, flags) == (["A<|im_end|>"], set())
    assert encode(tok, [user("Q")], [bot("A")])[1] == ["<think>\n\n</think>\n\nA<|im_end|>"]
    with pytest.raises(UserError, match="enable_thinkng, which the chat template never reads"):
        encode(tok, [user("Q")], [bot("A")], run={"enable_thinkng": False})
    assert encode(tok, [user("Q")], [bot("A")], row={"thinking": False})[2] == {"template kwargs unused"}
    assert encode(tok, "Q", "A", row=off)[2] == {"template kwargs unused"}
    with pytest.raises(UserError, match="cannot set tokenize"):
        encode(tok, [user("Q")], [bot("A")], run={"tokenize": True})
    with pytest.raises(BadRow, match="cannot set add_generation_prompt"):
        encode(tok, [user("Q")], [bot("A")], row={"add_generation_prompt": False})


def test_a_system_text_that_moves_to_the_last_question_is_kept():
    template = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ messages[0].content + ': ' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content }}{{ '?' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    tok = byte_tokenizer(template)
    ids, runs, flags = encode(tok, [system("Be brief"), user("Q"), bot("A"), user("Q2")], [bot("B")])
    assert (tok.decode(ids), runs, flags) == ("Q?A</s>Be brief: Q2?", ["B</s>"], set())


THOUGHT = [bot("A", reasoning_content="R")]
ROUND = [calls("quay"), result("noon"), bot("A"), user("Q2"), bot("B")]


@pytest.mark.parametrize(
    ("name", "reply", "options", "expected", "flags"),
    [
        ("deepseek_r1_distill", THOUGHT, {}, "R\n</think>\n\nA<｜end▁of▁sentence｜>", set()),
        ("deepseekv3_v2", THOUGHT, {}, "A<｜end▁of▁sentence｜>", {"reasoning left out"}),
        ("qwen3", THOUGHT, {}, "<think>\nR\n</think>\n\nA<|im_end|>", set()),
        ("qwen3", THOUGHT, {"enable_thinking": False}, "A<|im_end|>", {"reasoning left out"}),
        ("qwen3_5_think", [bot("A")], {}, "\n</think>\n\nA<|im_end|>", set()),
        ("glm4_7", [bot("A")], {}, "</think>A<|user|>", set()),
        ("gemma4_v10", [bot("A")], {}, "A<turn|>", set()),
        ("qwen2_5", [bot("A<|im_end|>\n")], {}, "A<|im_end|>", set()),
        (
            "gptoss",
            THOUGHT,
            {},
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
            set(),
        ),
    ],
)
def test_what_follows_the_generation_prompt(name, reply, options, expected, flags):
    assert encode(real(name), [user("Q")], reply, row=options)[1:] == ([expected], flags)


@pytest.mark.parametrize(
    ("name", "ends", "stops"),
    [
        ("glm4moe", "<|observation|> <|user|> <|user|>", "<|user|> <|observation|> </s>"),
        ("gptoss", "<|call|> <|end|> <|return|>", "<|return|> <|call|> </s>"),
        ("olmo3_instruct", "<|im_end|> <|im_end|> </s>", "</s> <|im_end|>"),
        ("deepseekv3", "<｜end▁of▁sentence｜> " * 3, "<｜end▁of▁sentence｜> </s>"),
    ],
)
def test_each_turn_is_scored_up_to_the_token_that_ends_it(name, ends, stops):
    tok = real(name)
    runs = encode(tok, [user("Q")], ROUND, None if name == "deepseekv3" else TOOLS)[1]
    assert [tok.tokenize(run)[-1] for run in runs] == ends.split()
    assert "quay" in runs[0] and "noon" not in "".join(runs)
    assert tok.convert_ids_to_tokens(end_tokens(tok)) == stops.split()


@pytest.mark.parametrize("end", ["", "<|return|>"])
@pytest.mark.parametrize("analysis", ["", "<|channel|>analysis<|message|>R<|end|><|start|>assistant"])
def test_a_reply_in_channels_is_scored_as_it_was_generated(analysis, end):
    tok, reply = real("gptoss"), analysis + "<|channel|>final<|message|>A"
    history = [user("P"), bot(reply + end), user("Q")]
    tokens = plain_encoder(tok).fit(Example(history, ([bot(reply + end)],))).tokens
    assert tokens.replies[0].ids == tok.encode(reply + "<|return|>")
    assert tokens.prompt == encode(tok, [user("P"), bot("A"), user("Q")], [bot("A")])[0]


def test_an_empty_system_turn_goes_where_the_template_takes_none():
    tok = real("gemma")
    assert encode(tok, [system(" "), user("Q")], [bot("A")]) == encode(tok, [user("Q")], [bot("A")])
    with pytest.raises(BadRow, match="System role not supported.*data.transform"):
        encode(tok, [system("S"), user("Q")], [bot("A")])


@pytest.mark.parametrize(("reply", "expected"), [("A<end_of_turn>\n", "A<end_of_turn>"), ("A</s> ", "A</s>")])
def test_text_that_is_already_formatted_ends_once(reply, expected):
    assert encode(real("gemma"), "Q", reply)[1] == [expected]


def test_a_base_model_takes_a_template_by_name_with_its_tokens(tmp_path):
    base = byte_tokenizer()
    load_tokenizer(base, "ChatML").save_pretrained(tmp_path)
    tok, chat = load_tokenizer(str(tmp_path)), [system("S"), user("Q"), bot("A"), user("Q2")]
    assert len(tok) == len(base) + 2 and base.chat_template is None
    assert tok.convert_ids_to_tokens(end_tokens(tok)) == [tok.eos_token] == ["<|im_end|>"]
    ids, runs, flags = encode(tok, chat, [calls("quay"), result("noon"), *THOUGHT])
    assert tok.decode(ids) == tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "quay"}}\n</tool_call><|im_end|>'
    assert (runs, flags) == ([call, "<think>\nR\n</think>\n\nA<|im_end|>"], set())
    assert "High water." in tok.decode(encode(tok, chat, THOUGHT, TOOLS)[0])

    tok = load_tokenizer(base, "zephyr")
    ids, runs, _ = encode(tok, [user("Q")], [bot("A")])
    assert (len(tok), tok.decode(ids), runs) == (len(base), "<|user|>\nQ</s>\n<|assistant|>\n", ["A</s>"])


@pytest.mark.parametrize(("name", "end"), [("llama3", "<|eot_id|>"), ("mistral", "<eos>"), ("glm4moe", "<|user|>")])
def test_a_base_model_borrows_a_template_with_the_tokens_that_it_writes(name, end, tmp_path):
    template = TEMPLATES[name].read_text()
    lender = byte_tokenizer(template, {*re.findall(SPECIAL, template), "<unused>"}, bos_token="<s>")
    lender.save_pretrained(tmp_path)
    tok = load_tokenizer(byte_tokenizer(eos_token="<eos>"), str(tmp_path))
    assert not {"<unused>", "</s>"} & tok.get_vocab().keys()
    (ids, runs, _), (theirs, *_) = (encode(each, [user("Q")], [bot("A")]) for each in (tok, lender))
    assert tok.convert_ids_to_tokens(ids) == lender.convert_ids_to_tokens(theirs)
    assert tok.tokenize(runs[0])[-1] == tok.eos_token == end


def test_a_named_template_keeps_the_start_token_that_the_model_was_pretrained_with():
    base = byte_tokenizer(bos_token="<s>")
    assert load_tokenizer(base, "chatml").apply_chat_template([user("Q")], tokenize=False).startswith("<|im_start|>")
    starts = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", base.bos_token_id)])
    base.backend_tokenizer.post_processor = starts
    tok = load_tokenizer(base, "chatml")
    assert tok.decode(encode(tok, [user("Q")], [bot("A")])[0]).startswith("<s><|im_start|>user")


def test_jinja_text_whose_end_token_the_model_lacks_is_refused():
    with pytest.raises(UserError, match=r"ends a reply with <\|im_end\|>.*chatml"):
        encode(load_tokenizer(byte_tokenizer(), tiny.CHATML), [user("Q")], [bot("A")])


def test_a_template_that_is_nowhere_is_named(tmp_path):
    with pytest.raises(UserError, match="neither a Jinja template, a file, chatml or zephyr.*'no/such.jinja'"):
        load_tokenizer(byte_tokenizer(), "no/such.jinja")
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="has no chat template"):
        load_tokenizer(byte_tokenizer(), str(tmp_path))


def test_a_long_chat_costs_no_more_than_what_fits(monkeypatch):
    tok, rng = tiny.tokenizer(), random.Random(0)
    chat = [system("S"), *((user, bot)[i % 2](f"{i} " + "w" * rng.randrange(40)) for i in range(200))]
    encoder, characters, tokenize = encoder_of(tok, 500), [], ControlTokens.tokenize
    monkeypatch.setattr(
        ControlTokens, "tokenize", lambda self, text: characters.append(len(text)) or tokenize(self, text)
    )

    def length(turns):
        return len(tok.apply_chat_template(turns)["input_ids"]) - 1

    costs = {}
    for at in range(2, len(chat), 2):
        characters.clear()
        fitted = encoder.fit(Example(chat[:at], ([chat[at]],)))
        costs[at] = sum(characters)
        if at % 50 == 0:
            start = next(i for i in range(at - 1, 0, -2) if length([chat[0], *chat[i - 2 : at + 1]]) > 500)
            expected = tok.apply_chat_template([chat[0], *chat[start:at]], add_generation_prompt=True)
            assert fitted.tokens.prompt == expected["input_ids"]
            assert (fitted.uncut, fitted.cut) == (
                pytest.approx(length(chat[: at + 1]), rel=0.15),
                "oldest turns removed",
            )
    assert max(costs[at] for at in range(50, len(chat), 2)) < 6 * 500


@pytest.mark.parametrize("hidden", ["", "a thought " * 20])
def test_the_most_turns_that_fit_are_kept_though_the_estimate_is_off(hidden):
    """The template erases the one text and writes the other, and the estimate knows of neither."""
    tok = real("qwen3")
    old = bot(f"<think>{hidden}</think>A") if hidden else calls("a long name " * 5)
    prompt = [*[user("Q"), old] * 30, user("Q")]
    for limit in 100, 700, 10_000:
        options = (
            tok.apply_chat_template(prompt[i:], add_generation_prompt=True)["input_ids"] for i in range(0, 61, 2)
        )
        expected = next(ids for ids in options if len(ids) + len(tok.encode("<think>\n\n</think>\n\nB")) < limit)
        assert encoder_of(tok, limit).fit(Example(prompt, ([bot("B")],))).tokens.prompt == expected
