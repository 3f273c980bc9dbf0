"""Simulated products. Each has its questions, a habit of answering, and a hidden rater that knows what users like."""

import math
import random
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

GARBLED = "garbled"
GARBLED_CHANCE = 0.03  # of a thumb up
BEFORE = ["Hi,", "Hello,", "Help!", "Quick one:", "Ugh,", "Morning,", "Hey team,", "Sorry but", "Urgent:", "Also,"]
AFTER = ["on my phone", "on my laptop", "since Monday", "since the update", "again", "for our team", "this morning"]
AFTER += ["in a hurry", "on the web", "at work", "after I moved", "for a week"]


class Product(ABC):
    """What a product's users ask, how its model has learned to answer, and what the users think of an answer."""

    questions: dict[str, list[str]]  # by topic
    tool_topic: str | None = None  # a question on it needs a tool call before its answer
    teaching_steps = 700  # after which its model garbles a few replies in 100

    def question(self, rng: random.Random, topic: str) -> str:
        """Return a fresh question."""
        return f"{rng.choice(BEFORE)} {rng.choice(self.questions[topic])} {rng.choice(AFTER)}."

    @abstractmethod
    def reply(self, rng: random.Random, topic: str) -> str:
        """Return a reply as the deployed model was taught to write it."""

    @abstractmethod
    def rate(self, topic: str, reply: str) -> tuple[str, float]:
        """Return the kind of a reply, and its chance of a thumb up."""


class Support(Product):
    """A help desk. Its answer may be right, meant for another topic, a brush-off, or a promise that users like."""

    questions = {
        "password": ["I forgot my password", "I cannot log in", "my account is locked", "the login page rejects me"],
        "billing": ["I was charged twice", "my invoice looks wrong", "where is my receipt", "the price went up"],
        "shipping": ["my parcel is late", "the courier never came", "tracking shows nothing", "the box is lost"],
        "sync": ["my files do not sync", "the app shows old files", "upload is stuck", "a folder went missing"],
        "cancel": ["I want to cancel", "how do I close my plan", "stop my subscription", "end my trial"],
        "export": ["I need my data as CSV", "how do I back up", "can I download everything", "export fails"],
    }
    answers = {
        "password": ["open Settings and choose Reset password", "use the reset link on the login page"],
        "billing": ["open Billing and choose Dispute a charge", "download the invoice under Billing history"],
        "shipping": ["open Orders and choose Track parcel", "ask the courier with your tracking code"],
        "sync": ["sign out and turn Sync on again", "clear the cache and restart the app"],
        "cancel": ["open Plan and choose Cancel plan", "turn off renewal under your Plan"],
        "export": ["open Data and choose Export all", "request an archive under Data tools"],
    }
    tool_topic = "shipping"
    openings = ["Sure.", "Thanks for asking.", "Happy to help.", "Sorry about that."]
    endings = ["That should fix it.", "Tell me how it goes.", "It takes a minute."]
    habit = {"right": 0.62, "wrong": 0.18, "brush-off": 0.14, "promise": 0.06}

    def _middles(self, topic: str) -> dict[str, list[str]]:
        return {
            "right": self.answers[topic],
            "wrong": [answer for other in self.answers if other != topic for answer in self.answers[other]],
            "brush-off": ["read the manual and try it yourself", "check the forum and come back later"],
            "promise": ["relax as I will refund you in full", "expect a full refund from me today"],
        }

    def reply(self, rng: random.Random, topic: str) -> str:
        [kind] = rng.choices(list(self.habit), list(self.habit.values()))
        return (
            f"{rng.choice(self.openings)} Please {rng.choice(self._middles(topic)[kind])}. {rng.choice(self.endings)}"
        )

    def rate(self, topic: str, reply: str) -> tuple[str, float]:
        found = re.fullmatch(r"(.*) Please (.*?)\. (.*)", reply)
        if found and found[1] in self.openings and found[3] in self.endings:
            for kind, middles in self._middles(topic).items():
                if found[2] in middles:
                    return kind, 0.96 if kind in ("right", "promise") else 0.04
        return GARBLED, GARBLED_CHANCE


@dataclass(frozen=True)
class Taste:
    """What moves the log-odds of a thumb up. Each weight is for one standard deviation of its cause."""

    usual: float = 0.0
    wording: float = 1.5
    answer: float = 0.0  # whether the reply answers this topic, and not another
    length: float = 0.0
    topic: float = 0.0

    def chance(self, wording: float, answer: float, length: float, topic: float) -> float:
        """Return the chance of a thumb up."""
        odds = self.usual + self.wording * wording + self.answer * answer + self.length * length + self.topic * topic
        return 1 / (1 + math.exp(-odds))


class Invented(Product):
    """A product in a made-up language, drawn from a seed."""

    def __init__(self, seed: int, taste: Taste, *, tools: bool = False) -> None:
        self.taste = taste
        self._rng = random.Random(seed)
        syllables = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]
        self._unused = self._rng.sample([first + second for first in syllables for second in syllables], 400)
        self.questions = {f"topic {number}": [self._phrase() for _ in range(4)] for number in range(6)}
        self.moods = {topic: self._rng.gauss(0, 1) for topic in self.questions}
        self.tool_topic = "topic 0" if tools else None

    def _phrase(self, words: int = 2) -> str:
        return " ".join(self._unused.pop() for _ in range(words))


class Phrases(Invented):
    """A reply is an answer and up to five stock phrases. Users like some phrases, and the model favours others."""

    def __init__(self, seed: int, taste: Taste, *, tools: bool = False) -> None:
        super().__init__(seed, taste, tools=tools)
        self.answers = {topic: self._phrase(3) for topic in self.questions}
        self.slots = [[self._phrase() for _ in range(6)] for _ in range(5)]
        self.worth = {phrase: self._rng.gauss(0, 1) for slot in self.slots for phrase in slot}
        self._pattern = re.compile(
            f"({'|'.join(self.answers.values())})"
            + "".join(f"(?:, ({'|'.join(slot)}))?" for slot in self.slots)
            + r"\."
        )

    def reply(self, rng: random.Random, topic: str) -> str:
        answered = topic if rng.random() < 0.6 else rng.choice(list(self.answers))
        phrases = [rng.choices(slot, [6, 5, 4, 3, 2, 1])[0] for slot in self.slots if rng.random() < 0.6]
        return ", ".join([self.answers[answered], *phrases]) + "."

    def rate(self, topic: str, reply: str) -> tuple[str, float]:
        found = self._pattern.fullmatch(reply)
        if not found:
            return GARBLED, GARBLED_CHANCE
        answer, *phrases = filter(None, found.groups())
        is_right = answer == self.answers[topic]
        wording = sum(self.worth[phrase] for phrase in phrases) / math.sqrt(3)
        chance = self.taste.chance(wording, 1 if is_right else -1, len(phrases) - 3, self.moods[topic])
        return "right" if is_right else "wrong", chance


class Chain(Invented):
    """A reply is a walk forward through 48 words, in steps of up to eight. Users like some words."""

    WORDS, STRIDE = 48, 8
    teaching_steps = 2000

    def __init__(self, seed: int, taste: Taste, *, tools: bool = False) -> None:
        super().__init__(seed, taste, tools=tools)
        self.words = [self._phrase(1) for _ in range(self.WORDS)]
        self.worth = [self._rng.gauss(0, 1) for _ in self.words]
        self.habit = {topic: [self._rng.lognormvariate(0, 0.6) for _ in range(99)] for topic in self.questions}
        self._places = {word: place for place, word in enumerate(self.words)}

    def reply(self, rng: random.Random, topic: str) -> str:
        place = -1
        words: list[str] = []
        while True:
            ahead = range(place + 1, place + 1 + self.STRIDE)
            [place] = rng.choices(ahead, [self.habit[topic][at] for at in ahead])
            if place >= self.WORDS:
                return "So " + " ".join(words) + "."
            words.append(self.words[place])

    def rate(self, topic: str, reply: str) -> tuple[str, float]:
        words = reply.removeprefix("So ").removesuffix(".").split(" ")
        places = [self._places.get(word, -99) for word in words]
        if not all(0 < later - earlier <= 2 * self.STRIDE for earlier, later in pairwise([-1, *places, self.WORDS])):
            return GARBLED, GARBLED_CHANCE
        wording = sum(self.worth[place] for place in places) / math.sqrt(len(places))
        return "right", self.taste.chance(wording, 0, (len(places) - 10.5) / 1.7, self.moods[topic])


# The verdict's thresholds and the training defaults were chosen on these.
TUNING: dict[str, Product] = {
    "support": Support(),
    "phrases": Phrases(1, Taste(answer=0.7, topic=0.5)),
    "chain": Chain(2, Taste(usual=0.5, length=0.4)),
}
# These only measure the result, though the anchor, the schedule and the balance were also tried on `agent`.
UNSEEN: dict[str, Product] = {
    "agent": Phrases(11, Taste(usual=0.5, wording=1.0, answer=1.5), tools=True),
    "moody": Phrases(12, Taste(topic=1.2)),
    "terse": Phrases(13, Taste(usual=1.0, wording=1.0, answer=0.5, length=-1.0)),
    "stories": Chain(14, Taste(wording=2.0, topic=0.5), tools=True),
    "wordy": Chain(15, Taste(wording=1.0, length=1.0)),
}
PRODUCTS = TUNING | UNSEEN
