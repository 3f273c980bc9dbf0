"""Short ways to write data and to look at what was prepared."""

import json
from functools import cache
from itertools import groupby

from lit_align._core.batch import Batch, BatchSpec, MicroStep
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.encoder import Encoder
from lit_align._models.tokenizer import load_tokenizer
from tests import tiny

tokenizer = cache(tiny.tokenizer)


@cache
def with_tools():
    """A tokenizer whose template shows tools, calls and reasoning."""
    return load_tokenizer(tiny.tokenizer(), "chatml")


def splits(source, *, paired=False, sft=False, tok=None, max_positions=None, **settings):
    spec = BatchSpec(tokenizer() if tok is None else tok, paired, not (paired or sft), max_positions, supervised=sft)
    return prepare(DataSettings(source, **{"val_fraction": 0} | settings), spec)


def train(source, **options):
    return splits(source, **options)["train"]


def encoder_of(tok, limit=10**6, **spec):
    return Encoder(BatchSpec(tok, False, False, **spec), DataSettings(max_length=limit, chat_format="plain"), limit)


def make_batch(split, indices):
    """A batch that is a whole optimizer step on one rank."""
    return Batch.at(split, MicroStep(split.fingerprint, len(split), (tuple(map(int, indices)),), len(indices), 1), 0)


def trl(split):
    return [split.example(i).to_trl() for i in range(len(split))]


def plain(source, **options):
    """The rows, with plain text left plain."""
    return trl(train(source, chat_format="plain", **options))


def scored(completion, tok=None):
    """The text of each run of scored tokens."""
    runs = groupby(zip(completion.ids.tolist(), completion.scored, strict=True), key=lambda token: token[1])
    return [(tok or tokenizer()).decode([id for id, _ in run]) for is_scored, run in runs if is_scored]


def row(prompt="Q", completion="A", label=True):
    return {"prompt": prompt, "completion": completion, "label": label}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)
