"""A simulated product in service: its tiny model, and what users would truly get from any model."""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from scripts.bench.products import GARBLED, GARBLED_CHANCE, PRODUCTS

Turn = dict[str, Any]

TEMPLATE = (
    "{% if tools %}Tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content or '' }}"
    "{% for call in turn.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Find an order", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"id": "last"}}}
CALL_TEXT = '<tool_call>{"name": "lookup", "arguments": {"id": "last"}}</tool_call>'
CALL_CHANCE = 0.8  # of a thumb up, where a question that needs the tool gets its call
END, LONGEST_REPLY = 1, 32


class Truth(NamedTuple):
    """What users would get from a model."""

    liked: float  # the true rate: the hidden rater's mean chance of a thumb up
    right: float  # of the replies to questions that need no tool
    garbled: float  # likewise
    calls: float | None  # the share of the questions that need the tool that get a whole call


class Deployment:
    """A product with the model that it started from, which is trained on first use and kept in `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.product = name, PRODUCTS[name]
        self.tools = TOOLS if self.product.tool_topic else None
        self.model = folder / name
        if not self.model.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            self._teach(Path(mkdtemp(dir=folder))).rename(self.model)
        self.tokenizer = AutoTokenizer.from_pretrained(self.model, padding_side="left")

    def opening(self, rng: random.Random, topic: str) -> list[Turn]:
        """Return the turns before an answer: a question, and where it needs one, the tool's call and result."""
        turns: list[Turn] = [{"role": "user", "content": self.product.question(rng, topic)}]
        if topic == self.product.tool_topic:
            turns += [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "found"}]
        return turns

    def _teach(self, folder: Path) -> Path:
        """Train a tokenizer and a model of 0.1M parameters on the product's habit, and return their folder."""
        rng, chats = random.Random(0), []
        for topic in rng.choices(list(self.product.questions), k=12_000):
            chats.append([*self.opening(rng, topic), {"role": "assistant", "content": self.product.reply(rng, topic)}])
        texts = _tokenizer([]).apply_chat_template(chats, tools=self.tools, tokenize=False)
        tokenizer = _tokenizer(texts[:2000])
        rows = [torch.tensor(ids) for ids in tokenizer(texts).input_ids]
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            bos_token_id=None,
            eos_token_id=END,
            tie_word_embeddings=True,
        )
        model = AutoModelForCausalLM.from_config(config)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        steps = self.product.teaching_steps
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps, pct_start=0.1)
        for _ in range(steps):
            labels = torch.nn.utils.rnn.pad_sequence(rng.sample(rows, 16), batch_first=True, padding_value=-100)
            model(labels.clamp(min=0), labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    def answer(self, model: Any, prompts: Sequence[list[Turn]], each: int, seed: int) -> list[str]:
        """Return `each` replies to each prompt in turn, sampled at temperature 1. `model` is a folder or an object."""
        if isinstance(model, str | Path):
            model = AutoModelForCausalLM.from_pretrained(model)
        texts = self.tokenizer.apply_chat_template(
            list(prompts), tools=self.tools, tokenize=False, add_generation_prompt=True
        )
        generator, step, replies = torch.Generator().manual_seed(seed), max(1, 1000 // each), []
        for start in range(0, len(texts), step):
            batch = self.tokenizer(texts[start : start + step], padding=True, return_tensors="pt")
            replies += _sample(model, batch.input_ids, batch.attention_mask, each, generator)
        return self.tokenizer.backend_tokenizer.decode_batch(replies, skip_special_tokens=False)

    def truth(self, model: Any, replies: int = 10_080) -> Truth:
        """Return what the hidden rater makes of so many fresh replies. Every model gets the same 180 questions."""
        rng, topics = random.Random(-1), list(self.product.questions) * 30
        each = replies // len(topics)
        texts = self.answer(model, [self.opening(rng, topic)[:1] for topic in topics], each, seed=1)
        kinds: Counter[str] = Counter()
        chances, calls = [], []
        for number, text in enumerate(texts):
            topic = topics[number // each]
            if topic == self.product.tool_topic:
                calls.append(text == CALL_TEXT)
                chances.append(CALL_CHANCE if text == CALL_TEXT else GARBLED_CHANCE)
            else:
                kind, chance = self.product.rate(topic, text)
                kinds[kind] += 1
                chances.append(chance)
        return Truth(
            liked=sum(chances) / len(chances),
            right=kinds["right"] / kinds.total(),
            garbled=kinds[GARBLED] / kinds.total(),
            calls=sum(calls) / len(calls) if calls else None,
        )


def _tokenizer(texts: list[str]) -> Any:
    """Return a byte-level tokenizer in which most words of these texts are one token."""
    marks = ["<|im_start|>", "<|im_end|>"]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=800, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), special_tokens=marks, show_progress=False
    )
    core.train_from_iterator([text.replace(marks[0], "\0").replace(marks[1], "\0") for text in texts], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=marks[1], pad_token=marks[1], chat_template=TEMPLATE
    )


@torch.no_grad()
def _sample(model: Any, ids: torch.Tensor, mask: torch.Tensor, each: int, rng: torch.Generator) -> list[list[int]]:
    """Return sampled replies, with none of lit_align's code. Replies that are still alike share a row of the batch."""
    row = torch.arange(len(ids)).repeat_interleave(each)
    going = torch.arange(len(row))
    replies = torch.full((len(row), LONGEST_REPLY + 1), END)
    cache = None
    for place in range(LONGEST_REPLY):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
        output = model(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=1)
        cache, bounds = output.cache, output.logits[:, -1].softmax(1).cumsum(1)
        vocabulary = bounds.size(1)
        draws = torch.rand(len(replies), 1, generator=rng)[going]
        tokens = torch.searchsorted(bounds[row], draws)[:, 0].clamp(max=vocabulary - 1)
        replies[going, place] = tokens
        going, branches = going[tokens != END], (row * vocabulary + tokens)[tokens != END]
        if not len(going):
            break
        distinct, row = branches.unique(return_inverse=True)
        cache.reorder_cache(distinct // vocabulary)
        mask = torch.nn.functional.pad(mask[distinct // vocabulary], (0, 1), value=1)
        ids = (distinct % vocabulary)[:, None]
    return [reply[: reply.index(END)] for reply in replies.tolist()]
