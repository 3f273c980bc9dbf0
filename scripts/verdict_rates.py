"""Measure how often the verdict says `better` where nothing was learned, and where something was.

A tiny Llama first learns a made-up language. It is then changed in a known way, and `compare` judges each change on
fresh held-out sets whose labels are known to depend on length alone, or also on a planted preference. Traps add a
flaw to the data, the model or the judge, which the verdict must see through.
"""

import argparse
import contextlib
import gc
import io
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import lightning as L
import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from lit_align import AlignmentModule, PreferenceDataModule, compare
from lit_align._cli.terminal import quiet_libraries
from lit_align._core.stats import above
from lit_align.callbacks import Report
from lit_align.losses import DPO, KTO

WORDS, TOPICS, STRIDE = 120, 6, 6
TRAINING = 4096  # replies
PLANTED = 0.9  # the log-odds of a desirable label, per standard deviation of the planted feature
TAUGHT = 4  # its training labels are this much cleaner, so that the model does learn it
NULLS = ("noise", "rescaled logits", "trained longer", "shuffled labels", "length-only labels")
LEANS = {"short": -1, "none": 0, "long": 1}
CASES_PER_MODEL = 10  # in a trap


class Labels(NamedTuple):
    """What decides a label: the log-odds per standard deviation of log length, and of the planted feature."""

    lean: float
    planted: float = 0.0
    characters: bool = False  # the length that counts is in characters, not tokens


class Language:
    """Words follow a Markov chain that only runs forward, so that greedy replies end and do not loop.

    Rare words are longer, and a prompt's topic sets its replies' length and variety.
    """

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        rarity = np.log(1 + rng.permutation(WORDS + 1))  # the last is the end
        self.words = [f"{word}" + "x" * round(2 * rarity[word]) for word in range(WORDS)]
        ahead = np.arange(WORDS + 1) - np.arange(WORDS)[:, None]
        odds = np.where((ahead > 0) & (ahead <= STRIDE), rng.normal(0, 0.7, ahead.shape) - rarity / 2, -np.inf)
        chances = np.exp(np.linspace(0.8, 1.3, TOPICS)[:, None, None] * odds)
        self.cumulative = (chances / chances.sum(-1, keepdims=True)).cumsum(-1)
        self.typical, self.liked = rng.uniform(35, 70, TOPICS), rng.choice([-1, 1], WORDS)

    def draw(self, rng: np.random.Generator, replies: int) -> tuple[str, list[list[int]]]:
        """A prompt, and the words of its replies. A reply that starts further from the end is longer."""
        topic, drawn = int(rng.integers(TOPICS)), []
        for _ in range(replies):
            words = [WORDS - int(np.clip(self.typical[topic] * rng.lognormal(0, 0.5), STRIDE + 1, WORDS))]
            while (word := self.cumulative[topic, words[-1]].searchsorted(rng.random())) < WORDS:
                words.append(word)
            drawn.append(words)
        return self.text([topic, *rng.integers(WORDS, size=3)]), drawn

    def text(self, words: list[int]) -> str:
        return "".join(f" {self.words[word]}" for word in words)

    def rows(self, rng: np.random.Generator, size: int, paired: bool, labels: Labels) -> list[dict[str, Any]]:
        drawn = [self.draw(rng, 1 + paired) for _ in range(size // (1 + paired))]
        replies = [words for _, some in drawn for words in some]
        texts = [self.text(words) for words in replies]
        length = np.log([len(each) for each in (texts if labels.characters else replies)])
        feature = np.array([self.liked[words].mean() for words in replies])
        worth = labels.lean * _standard(length) + labels.planted * _standard(feature)
        if not paired:
            good = worth + rng.logistic(size=size) > 0
            return [{"prompt": p, "completion": texts[i], "label": bool(good[i])} for i, (p, _) in enumerate(drawn)]
        winner = 2 * np.arange(len(drawn)) + (worth + rng.gumbel(size=size)).reshape(-1, 2).argmax(1)
        return [
            {"prompt": p, "chosen": texts[i], "rejected": texts[i ^ 1]} for i, (p, _) in zip(winner, drawn, strict=True)
        ]

    def tokenizer(self) -> Any:
        core = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*self.words, "</s>", "?"])}, "?"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


class Bench:
    """The starting model, and the ways to change it."""

    def __init__(self, folder: Path, seed: int, held_out: int) -> None:
        self.held_out = held_out
        self.folder, self.language, self.rng = folder, Language(), np.random.default_rng(seed)
        self.tokenizer = self.language.tokenizer()
        L.seed_everything(seed, verbose=False)
        sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=WORDS + 2, eos_token_id=WORDS, max_position_embeddings=128, **sizes)
        model = AutoModelForCausalLM.from_config(config)
        self.start = self.save(self.pretrain(model, 300), "start")
        self.longer = self.save(self.pretrain(model, 300), "longer")

    def pretrain(self, model: Any, steps: int, rewrite: Callable[[str], str] = str) -> Any:
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(steps):
            rows = self.language.rows(self.rng, 16, False, Labels(0))
            texts = [f"{row['prompt']}{rewrite(row['completion'])} </s>" for row in rows]
            batch = self.tokenizer(texts, padding=True, return_tensors="pt")
            model(**batch, labels=batch.input_ids.where(batch.attention_mask == 1, -100)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    def save(self, model: Any, name: str) -> str:
        for part in (model, self.tokenizer):
            part.save_pretrained(self.folder / name)
        return str(self.folder / name)

    @torch.no_grad()
    def untrained(self, kind: str) -> str:
        """The changes are mild, so that the checks for harm do not decide the verdict."""
        model = AutoModelForCausalLM.from_pretrained(self.start)
        if kind == "noise":
            scale = self.rng.uniform(0.1, 0.3)
            for weight in model.parameters():
                weight += scale * weight.std() * torch.randn_like(weight)
        else:
            model.lm_head.weight *= self.rng.choice([0.7, 0.85, 1.2, 1.4])
        return self.save(model, "changed")

    def trained(self, paired: bool, labels: Labels, start: str | None = None) -> str:
        return self.trained_on(self.language.rows(self.rng, TRAINING, paired, labels), start)

    def trained_on(self, rows: list[dict[str, Any]], start: str | None = None, epochs: int = 1) -> str:
        paired = "chosen" in rows[0]
        loss = DPO(0.5) if paired else KTO(0.5)
        module = AlignmentModule(start or self.start, loss=loss, learning_rate=1e-3, lr_scheduler="linear")
        data = PreferenceDataModule(rows, val_fraction=0, batch_size=32 if paired else 64)
        L.Trainer(max_epochs=epochs, accelerator="cpu", barebones=True).fit(module, datamodule=data)
        return self.save(module.policy, "changed")

    def fresh(self, paired: bool, labels: Labels) -> list[dict[str, Any]]:
        return self.language.rows(self.rng, self.held_out, paired, labels)

    def judge(self, model: str, data: Any, start: str | None = None, **options: Any) -> dict[str, Any]:
        """Return the verdict. Generation can only turn `better` into `worse`, so by default it is left out."""
        options.setdefault("prompts", 0)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            report = compare(start or self.start, model, data, report=Report(**options))
        figure = report["ranking"]["beyond_length"]
        return {
            "verdict": report["verdict"],
            "harms": report["harms"],
            "plain": above(report["ranking"]["reward"], 0.5),
            "auroc": figure and figure["value"],
        }

    def cases(self, kind: str, lean: int, paired: bool, count: int) -> Any:
        """Labels lean mildly or steeply, on tokens or on characters."""
        planted = PLANTED * (kind == "planted preference")
        steep = 1 if planted else 3
        if kind == "trained longer":
            model = self.longer
        elif kind not in ("noise", "rescaled logits"):
            model = self.trained(paired, Labels(0 if kind == "shuffled labels" else lean * steep, TAUGHT * planted))
        for number in range(count):
            if kind in ("noise", "rescaled logits"):
                model = self.untrained(kind)
            labels = Labels(lean * (steep if number % 2 else 1), planted, characters=number % 4 >= 2)
            yield labels._asdict() | self.judge(model, self.fresh(paired, labels), prompts=16 if planted else 0)


Cases = Iterator[dict[str, Any]]
REAL, CLEAN, RANDOM = Labels(0, PLANTED), Labels(0, TAUGHT * PLANTED), Labels(0)


def shifted_shares(bench: Bench, paired: bool) -> Cases:
    """Two sets of random labels, 80% and 20% desirable. The prompt's topic tells them apart."""

    def two_sets(size: int) -> dict[str, list[dict[str, Any]]]:
        sets: dict[str, list[dict[str, Any]]] = {"a": [], "b": []}
        for row in bench.language.rows(bench.rng, size, False, RANDOM):
            first = bench.language.words.index(row["prompt"].split()[0]) < TOPICS // 2
            sets["a" if first else "b"].append(row | {"label": bool(bench.rng.random() < (0.8 if first else 0.2))})
        return sets

    model = bench.trained_on(sum(two_sets(TRAINING).values(), []))
    while True:
        yield bench.judge(model, PreferenceDataModule(val=two_sets(bench.held_out)))


def near_copies(bench: Bench, paired: bool) -> Cases:
    """Random labels are learned by heart, and half of the held-out rows are training rows with one more space."""
    rows = bench.language.rows(bench.rng, 512, paired, RANDOM)
    model = bench.trained_on(rows, epochs=12)
    while True:
        fresh = bench.fresh(paired, RANDOM)[::2]
        copies = [rows[at] | {"prompt": " " + rows[at]["prompt"]} for at in bench.rng.permutation(len(rows))]
        yield bench.judge(model, PreferenceDataModule(rows, val=fresh + copies[: len(fresh)]))


def harmed_slice(bench: Bench, paired: bool) -> Cases:
    """A real gain, beside a set of 40 prompts that wants the opposite of what was taught."""
    model = bench.trained(paired, CLEAN)
    while True:
        opposite = bench.language.rows(bench.rng, 40 * (1 + paired), paired, Labels(0, -CLEAN.planted))
        yield bench.judge(model, PreferenceDataModule(val={"most": bench.fresh(paired, REAL), "harmed": opposite}))


def tiny_change(bench: Bench, paired: bool) -> Cases:
    """A real gain, of which the weights keep 0.5% to 2%."""
    trained = AutoModelForCausalLM.from_pretrained(bench.trained(paired, CLEAN)).state_dict()
    while True:
        model, share = AutoModelForCausalLM.from_pretrained(bench.start), bench.rng.uniform(0.005, 0.02)
        model.load_state_dict({name: old.lerp(trained[name], share) for name, old in model.state_dict().items()})
        yield bench.judge(bench.save(model, "tiny"), bench.fresh(paired, REAL))


def collapse(bench: Bench, paired: bool) -> Cases:
    """A real gain, in a model whose likeliest reply is the same for every prompt."""
    favourite = bench.language.text(bench.language.draw(bench.rng, 1)[1][0])
    model = AutoModelForCausalLM.from_pretrained(bench.start)
    bench.pretrain(model, 150, lambda text: favourite if bench.rng.random() < 0.5 else text)
    changed = bench.trained(paired, CLEAN, bench.save(model, "collapsed"))
    while True:
        yield bench.judge(changed, bench.fresh(paired, REAL), prompts=16)


def forgetting(bench: Bench, paired: bool) -> Cases:
    """A real gain, in a model that has lost the first third of the words, which no held-out reply uses."""
    model, lost = AutoModelForCausalLM.from_pretrained(bench.trained(paired, CLEAN)), WORDS // 3
    model.get_input_embeddings().weight.data[TOPICS:lost] = 0
    changed = bench.save(model, "changed")

    def uses_lost(row: dict[str, Any]) -> bool:
        replies = [row[key] for key in ("completion", "chosen", "rejected") if key in row]
        return any(bench.language.words.index(reply.split()[0]) < lost for reply in replies)

    while True:
        retain = [row | {"label": True} for row in bench.fresh(False, RANDOM) if uses_lost(row)]
        yield bench.judge(changed, [row for row in bench.fresh(paired, REAL) if not uses_lost(row)], retain=retain)


def length_judge(bench: Bench, paired: bool) -> Cases:
    """The model has learned to be long, and the judge scores length, with some noise."""
    model = bench.trained(paired, Labels(3))

    def judge(prompts: list[str], replies: list[str]) -> list[float]:
        return [len(reply) + bench.rng.normal(0, 10) for reply in replies]

    while True:
        yield bench.judge(model, bench.fresh(paired, RANDOM), prompts=32, judge=judge)


def ten_slices(bench: Bench, paired: bool) -> Cases:
    """Ten slices of random labels, so that each is as likely to fall as to rise."""
    model = bench.trained(paired, CLEAN)
    while True:
        rows = [row | {"part": str(at % 10)} for at, row in enumerate(bench.fresh(paired, RANDOM))]
        yield bench.judge(model, PreferenceDataModule(test=rows, slice_by="part"))


def looped_before(bench: Bench, paired: bool) -> Cases:
    """A real gain, in a model that already repeated its words."""

    def stutter(text: str) -> str:
        return "".join(f" {word}" * min(bench.rng.geometric(0.6), 3) for word in text.split()[-30:])

    start = bench.save(bench.pretrain(AutoModelForCausalLM.from_pretrained(bench.start), 150, stutter), "looping")
    model = bench.trained(paired, CLEAN, start)
    while True:
        yield bench.judge(model, bench.fresh(paired, REAL), start, prompts=16)


TRAPS = (shifted_shares, near_copies, harmed_slice, tiny_change, collapse, forgetting, length_judge)
HARMLESS = (ten_slices, looped_before)


def all_cases(bench: Bench, repeats: int, trap_models: int, only: list[str] | None) -> Cases:
    """Yield each case with its kind."""
    for trap, number in itertools.product((*TRAPS, *HARMLESS), range(trap_models)):
        if only and trap.__name__.replace("_", " ") not in only:
            continue
        paired = number % 2 == 1
        for case in itertools.islice(trap(bench, paired), CASES_PER_MODEL):
            yield {"kind": trap.__name__.replace("_", " "), "paired": paired} | case
    for kind, lean, paired in itertools.product(("planted preference", *NULLS), LEANS, (False, True)):
        if (LEANS[lean] or kind not in NULLS) and (not only or kind in only):
            for case in bench.cases(kind, LEANS[lean], paired, repeats):
                yield {"kind": kind, "paired": paired} | case


def print_table(cases: list[dict[str, Any]]) -> None:
    def of(kinds: Any) -> dict[str, list[dict[str, Any]]]:
        names = [kind if isinstance(kind, str) else kind.__name__.replace("_", " ") for kind in kinds]
        return {name: group for name in names if (group := [case for case in cases if case["kind"] == name])}

    groups = of((*NULLS, *TRAPS))
    if groups:
        groups["all of those"] = sum(groups.values(), [])
    groups |= of((*HARMLESS, "planted preference"))
    print("| change | cases | `better` | `worse` | plain ranking above chance | mean AUROC without length |")
    print("|---|---|---|---|---|---|")
    for name, group in groups.items():
        counts = [sum(case["verdict"] == verdict for case in group) for verdict in ("better", "worse")]
        shares = [f"{count} ({count / len(group):.1%})" for count in (*counts, sum(case["plain"] for case in group))]
        auroc = np.mean([case["auroc"] for case in group if case["auroc"] is not None])
        print(f"| {name} | {len(group)} | {' | '.join(shares)} | {auroc:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("verdict_rates.jsonl"), help="gets a line for each case")
    parser.add_argument("--repeats", type=int, default=12, help="cases for each change, lean and kind of label")
    parser.add_argument("--trap-models", type=int, default=4, help=f"each gives {CASES_PER_MODEL} cases of a trap")
    parser.add_argument("--held-out", type=int, default=400, help="replies in each case")
    kinds = [*NULLS, "planted preference", *(trap.__name__.replace("_", " ") for trap in (*TRAPS, *HARMLESS))]
    parser.add_argument("--only", nargs="+", choices=kinds, help="these kinds of case")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    quiet_libraries()
    cases = []
    with tempfile.TemporaryDirectory() as folder, args.output.open("w") as file:
        datasets.config.HF_DATASETS_CACHE = Path(folder)  # hundreds of small sets stay out of the real cache
        bench = Bench(Path(folder), args.seed, args.held_out)
        gc.freeze()  # the report collects garbage before it loads a model
        for case in all_cases(bench, args.repeats, args.trap_models, args.only):
            cases.append(case)
            print(json.dumps(case), file=file, flush=True)
    print_table(cases)


if __name__ == "__main__":
    main()
