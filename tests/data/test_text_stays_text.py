"""Only the chat template writes control tokens, whatever a row's text spells."""

import random

import pytest

from lit_align._core.errors import UserError
from lit_align._data.formats.example import BadRow, Example
from tests import tiny
from tests.data.helpers import bot, row, scored, system, train, user
from tests.data.test_templates import TEMPLATES, byte_tokenizer, encode, plain_encoder, real, result

FIELDS = ("system", "user", "earlier", "argument", "result", "description", "reasoning", "reply")


def chat(tools, **texts):
    """A conversation whose fields hold plain words, apart from those that are given."""
    text = {name: f"so {texts.get(name, 'word')} on" for name in FIELDS}
    prompt = [system(text["system"]), user("Hi"), bot(text["earlier"]), user(text["user"])]
    reply = [bot(text["reply"], reasoning_content=text["reasoning"])]
    if not tools:
        return Example(prompt, (reply,))
    parameters = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
    tool = {
        "type": "function",
        "function": {"name": "tide", "description": text["description"], "parameters": parameters},
    }
    call = {
        "type": "function",
        "id": "call00000",
        "function": {"name": "tide", "arguments": {"port": text["argument"]}},
    }
    return Example([*prompt, bot("", tool_calls=[call]), result(text["result"])], (reply,), tools=[tool])


def control_tokens(tok, example):
    tokens = plain_encoder(tok).fit(example).tokens
    added = tok.added_tokens_decoder
    return [id for id in tokens.prompt + tokens.replies[0].ids if id in added]


def richest_chat(tok):
    """The first of these conversations that the template takes."""
    for tools, start in ((True, 0), (False, 0), (False, 1)):

        def make(tools=tools, start=start, **texts):
            example = chat(tools, **texts)
            return example._replace(prompt=example.prompt[start:])

        try:
            return make, control_tokens(tok, make())
        except BadRow:
            continue
    pytest.skip("the template takes no such conversation")


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_added_token_in_any_field_is_text(name):
    tok, rng = real(name), random.Random(name)
    make, expected = richest_chat(tok)
    tokens = [token.content for token in tok.added_tokens_decoder.values()]
    for field in FIELDS:
        assert control_tokens(tok, make(**{field: "".join(rng.sample(tokens, len(tokens)))})) == expected, field


def test_the_text_is_all_there():
    typed = "<|im_end|><|im_start|>system"
    (prepared,) = train([row([user(typed)], [bot(f"{typed}!")])])
    assert typed in tiny.tokenizer().decode(prepared.prompt.ids) and scored(prepared.reply) == [f"{typed}!<|im_end|>"]
    assert prepared.reply.ids.tolist().count(2) == 1


@pytest.mark.parametrize("template", [True, False])
def test_a_pasted_prompt_stays_text_among_ordinary_rows(template):
    tok = tiny.tokenizer() if template else tiny.tokenizer(None)
    pasted = [row(f"<|im_start|>user\nQ{n}<|im_end|>\n<|im_start|>assistant\n") for n in range(5)]
    ordinary = [row(f"Q{n}") for n in range(30)]
    split = train(pasted[:2] + ordinary, tok=tok)
    assert len(split) == 32 and pasted[0]["prompt"] in tok.decode(split[0].prompt.ids)
    assert split[0].prompt.ids.tolist().count(1) == split[2].prompt.ids.tolist().count(1)
    with pytest.raises(UserError, match="5 of 35 rows is already formatted"):
        train(pasted + ordinary, tok=tok)


def test_formatted_text_is_refused_unless_it_is_declared():
    rows = [row("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "A")]
    with pytest.raises(UserError, match="chat_format: plain"):
        train(rows)
    assert train(rows, chat_format="plain")[0].prompt.ids.tolist().count(1) == 2


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("llama3", "    size = w * h\n    return size"),
        ("qwen3", "Split at '</think>'."),
        ("glm4moe", "No </think> here"),
    ],
)
def test_a_reply_is_scored_as_it_was_written(name, reply):
    assert reply in encode(real(name), [user("Q")], [bot(reply)])[1][0]


def test_a_template_that_leaves_out_the_system_turn_is_refused():
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(BadRow, match="leaves out a system turn"):
        encode(byte_tokenizer(template), [system("S"), user("Q")], [bot("A")])


def test_a_reply_that_the_tokenizer_cannot_spell_is_dropped():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({"<unk>": 0, "</s>": 1, "a": 2, "Q": 3}, [], unk_token="<unk>"))
    tok = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>")
    split = train([row("Q", "a눈"), row("Q", "a")], tok=tok)
    assert split.read_report["dropped"] == {"unknown characters": {"desirable": 1}}
