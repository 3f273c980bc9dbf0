"""Recognises each row's format from its columns, and reads it into examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from lit_align._core.errors import UserError
from lit_align._data.formats import turns as chat
from lit_align._data.formats.assemble import assemble, find_prompt, read_messages
from lit_align._data.formats.candidates import Candidates, a_wins, read_candidates, read_generated
from lit_align._data.formats.cells import decoded, without_nulls
from lit_align._data.formats.columns import MEDIA, Columns, Fields, Seen, listed, normalized
from lit_align._data.formats.dialects import read_messages as logged_messages
from lit_align._data.formats.envelopes import may_lack_text, unwrap
from lit_align._data.formats.example import BadRow, Dropped, Example, Found, Missing, Scored, quote
from lit_align._data.formats.exports import REPEATS_CHATS, rewritten
from lit_align._data.formats.feedback import Feedback
from lit_align._data.formats.labels import TIE, UNRATED, as_number, as_score, read_label
from lit_align._data.formats.logs import ChatLog, signals_in
from lit_align._data.formats.pictures import RowImages
from lit_align._data.formats.unread import was_stopped
from lit_align._data.formats.whole_source import Learned, rating_paths, refuse_unread_rating
from lit_align._data.settings import DataSettings

Parsed = tuple[str, Sequence[Found]]  # the format's name, and what the row holds
# What the rows are for: a paired loss, an unpaired one, supervised learning, or sampling.
Use = Literal["pairs", "labels", "replies", "prompts"]

NO_TEXT = "trace with no text"
RATED_TURNS = "chat logs with rated turns"


class Parser:
    """The reader of one source's rows, in any format that we know."""

    def __init__(
        self,
        settings: DataSettings,
        use: Use,
        *,
        chat: bool,
        learned: Learned,
        takes_images: bool,
        feedback: Feedback | None = None,
    ) -> None:
        self.feedback = None if use == "prompts" else feedback
        self.settings = settings
        self.columns = Columns(settings.columns, shared=settings.has_named_sets)
        self.use = use
        self.learned = learned
        self.takes_images = takes_images
        self.trains_unrated = use == "replies" and settings.unrated == "desirable"
        self.chat = chat  # whether plain text will go through the chat template

    def parse(self, row: Any, file: int, folder: Path, seen: Seen) -> list[Found]:
        """Return the row's examples. `file` is the number of its file, which lies in `folder`."""
        if self.use == "prompts" and isinstance(row, str):
            row = {"prompt": row}
        if chat.is_chat(row):
            row = {"messages": row}
        product, plain_row = rewritten(row)
        if product and self.columns.mapping.keys() - {"system", "tools"}:  # the user's own reading goes first
            product, plain_row = None, row
        fields = self.columns.pick(plain_row, seen)
        if product == REPEATS_CHATS and self.settings.signals:
            raise UserError("data.signals needs Open WebUI's export of chats. That of feedback repeats each chat.")
        is_unrated = self.feedback is not None and not self.trains_unrated and self.feedback.leaves_unrated(fields)
        if dropped := unwrap(fields, is_unrated=is_unrated):
            return [dropped]
        pictures = RowImages(fields, folder, file, self.settings, takes_images=self.takes_images)
        for name in MEDIA:
            if fields.holds_something(name):
                raise BadRow(
                    f"the column {fields.name(name)!r} holds {name}, which cannot be trained on with this model. "
                    f"If the text stands without them, hide the column with data.columns: {{{name}: null}}"
                )
        kwargs = without_nulls(decoded(fields.get("chat_template_kwargs"))) or None
        if not isinstance(kwargs, dict | None):
            raise BadRow(f"chat_template_kwargs must be a mapping, not {quote(kwargs)}")
        try:
            name, found = self._parse(fields)
        except Missing as missing:
            if may_lack_text(fields):
                return [Dropped(NO_TEXT)]
            raise BadRow(f"there is no {missing}; {self._how_to_name(fields)}") from None
        if not all(isinstance(item, Dropped) for item in found):
            fields.seen["serialized turns", fields.has_serialized_turns] += 1
        fields.seen["format", f"{product} {name}" if product else name] += 1
        return [_finished(item, fields, kwargs, pictures) for item in found]

    def _how_to_name(self, fields: Fields) -> str:
        advice = (
            f"the columns are {listed(fields.row)}. data.columns maps other names and dotted paths, as in "
            "{prompt: query, completion: answer, label: feedback.vote}, and data.transform rewrites rows"
        )
        if fields.in_table and not any(map(self.columns.knows, fields.row)):
            advice += ". If those are values, the table has no header row: add one, such as prompt,completion,label"
        return advice

    def _parse(self, fields: Fields) -> Parsed:
        if fields.in_table and fields.filled("label") and not (fields.filled("chosen") or fields.filled("rejected")):
            fields.hide("chosen", "rejected")  # the columns of other rows
        has_reply = any(name in fields for name in ("chosen", "rejected", "completion"))
        if "preferred_output" in fields or "non_preferred_output" in fields:
            return self._openai(fields)
        if fields.is_mapped("completions"):
            return self._scored(fields, read_candidates(fields, "completions"))
        for name in ("output_a", "output_b"):
            if name in fields and (not has_reply or fields.is_mapped(name) or normalized(fields.name(name)) == name):
                return self._side_by_side(fields)
        if "chosen" in fields or "rejected" in fields:
            return self._pair(fields)
        if "completion" in fields and (fields.filled("prompt") or not _is_log(fields)):
            if (fields.filled("scores") or fields.filled("ranks")) and isinstance(decoded(fields["completion"]), list):
                return self._scored(fields, read_candidates(fields, "completion"))
            return self._single(fields)
        if "completions" in fields and not _is_log(fields):
            return self._scored(fields, read_candidates(fields, "completions"))
        if "messages" in fields:
            return self._log(fields)
        if self.use == "prompts" and find_prompt(fields, [""]) is not None:
            return "prompts", [self._example(fields, [""])]
        raise Missing("prompt" if self.use == "prompts" else "completion (or chosen and rejected, or messages)")

    def _example(self, fields: Fields, replies: list[Any]) -> Example:
        return assemble(fields, replies, templated=self.chat)

    def _openai(self, fields: Fields) -> Parsed:
        request, *replies = map(decoded, _need(fields, "input", "preferred_output", "non_preferred_output"))
        if not isinstance(request, dict) or not request.get("messages"):
            raise BadRow(f"input must hold messages, and is {quote(request)}")
        fields.hide("prompt", "system", "history")
        for name in ("messages", "tools"):
            fields.put(name, request.get(name), like="input")
        return "OpenAI preference pairs", [self._example(fields, replies)]

    def _side_by_side(self, fields: Fields) -> Parsed:
        replies = _need(fields, "output_a", "output_b")
        name = "HALOs pairs" if normalized(fields.name("output_a")) == "output_a" else "votes between two replies"
        if any(reply is None or (isinstance(texts := decoded(reply), list) and None in texts) for reply in replies):
            return name, [Dropped("null reply")]  # an arena logs one where a model failed to answer
        first = self.use == "prompts" or a_wins(fields)
        if isinstance(first, Dropped):
            return name, [first]
        return name, [self._example(fields, replies if first else replies[::-1])]

    def _pair(self, fields: Fields) -> Parsed:
        if "chosen" not in fields and "completion" in fields:
            fields.put("chosen", fields["completion"], like="completion")
        elif "chosen" not in fields and _is_log(fields):  # ms-swift: the conversation ends in the chosen reply
            turns, rejected = read_messages(fields), chat.turns_or_text(fields["rejected"], in_table=fields.in_table)
            if isinstance(rejected, list) and rejected and rejected[0]["role"] != "assistant":  # a whole conversation
                fields.put("chosen", turns, like="messages")
                fields.hide("prompt", "messages")
            else:
                fields.put("chosen", turns[-1:], like="messages")
                fields.put("prompt", turns[:-1], like="messages")
            return "ms-swift pairs", [self._example(fields, _need(fields, "chosen", "rejected"))]
        example = self._example(fields, _need(fields, "chosen", "rejected"))
        return f"{_family(fields, 'chosen')} pairs", [example]

    def _scored(self, fields: Fields, candidates: Candidates) -> Parsed:
        name = f"replies {'ranked' if candidates.ranked else 'scored'} by {candidates.by}"
        if self.use == "prompts":
            return name, [self._example(fields, candidates.replies[:1] or [""])]
        generated = read_generated(fields, candidates.replies)
        examples = [self._example(fields, [reply])._replace(generated=generated) for reply in candidates.replies]
        if any(example.is_chat for example in examples):
            examples = [example.as_chat() for example in examples]
        if any(example.prompt != examples[0].prompt for example in examples):
            raise BadRow("the replies differ before the assistant speaks, so they have no common prompt")
        if candidates.marks is None:
            fields.seen["label", False] += self.use == "replies"
            trained = self.trains_unrated or (self.use == "replies" and not self.learned.has_ratings)
            return "replies with no scores", examples if trained and examples else [UNRATED]
        fields.seen["label", True] += 1
        scores = candidates.scores()
        rated = [(example, score) for example, score in zip(examples, scores, strict=True) if score is not None]
        unscored = [example for example, score in zip(examples, scores, strict=True) if score is None]
        unrated = unscored if self.trains_unrated else [UNRATED] * len(unscored)
        if not rated:
            return name, unrated or [UNRATED]
        if self.use != "pairs" and not candidates.ranked:
            worded = all(isinstance(mark, bool | None) for mark in candidates.marks)
            if (threshold := 1 if worded else self.settings.label_threshold) is not None:
                return name, [*(example._replace(desirable=score >= threshold) for example, score in rated), *unrated]
        if self.use == "labels":
            hint = "" if candidates.ranked else "; with data.label_threshold, each reply is labelled by its score"
            fields.remark(f"a prompt's best reply is desirable, and its worst is undesirable{hint}")
        return name, [Scored([example for example, _ in rated], [score for _, score in rated]), *unrated]

    def _single(self, fields: Fields) -> Parsed:
        kind = fields.row.get("type")
        family = "HALOs" if isinstance(kind, str) and kind == "binary_feedback" else _family(fields, "completion")
        if self.feedback:
            self.feedback.label(fields)
        how, verdict = self._verdict(fields)
        fields.seen["turns", "replies"] += 1
        fields.seen["turns", "rated"] += verdict not in (None, UNRATED)
        if isinstance(verdict, Dropped):
            return f"{family} rows {how}", [verdict]
        ended = not ("stopped" in fields or was_stopped(fields.row))
        example = self._example(fields, [fields["completion"]])._replace(ended=ended)
        return f"{family} rows {how}", [_judged(example, verdict)]

    def _verdict(self, fields: Fields) -> tuple[str, bool | float | Dropped | None]:
        """What a row says of its one reply: a label, a score to make pairs by, or None where it need say nothing."""
        labelled = "label" in fields or fields.has_column("label")
        scored = "score" in fields or fields.has_column("score")
        if self.use == "prompts":
            return "with labels", None
        if self.use == "pairs" and scored and not fields.is_mapped("label"):
            if fields.get("score") == "tie":
                return "with scores", TIE
            score = as_score(fields.get("score"))
            return "with scores", UNRATED if score is None else score
        if scored and not fields.is_mapped("label") and (fields.is_mapped("score") or not labelled):
            return "with scores", self._label(fields, "score")
        if not labelled:
            fields.seen.update(("may rate", path) for path in rating_paths(fields.row))
        if self.use != "replies" or labelled:
            return "with labels", self._label(fields, "label")
        fields.seen["label", False] += 1
        if self.learned.has_ratings and not self.trains_unrated:
            return "with labels", UNRATED
        if "label" not in self.columns.mapping:
            turns = {fields.name("messages"): decoded(fields["messages"])} if "messages" in fields else {}
            refuse_unread_rating({**fields.row, **turns}, fields.seen)
        return "with no labels", None

    def _label(self, fields: Fields, column: str) -> bool | Dropped | None:
        """Return the row's label, or None for an unrated row that is trained all the same."""
        fields.seen["label", True] += 1
        label = self._read_label(fields, fields.get(column))
        return None if label == UNRATED and self.trains_unrated else label

    def _read_label(self, fields: Fields, value: Any) -> bool | Dropped:
        """Return what a label means in this source, where 0 may be a tie."""
        label = read_label(value, self.settings.label_threshold)
        if not isinstance(label, bool) or self.settings.label_threshold is not None:
            return label
        number = as_number(value)
        fields.seen["number", number] += 1
        return TIE if number == 0 and self.learned.zero_is_tie else label

    def _log(self, fields: Fields) -> Parsed:
        """One example for each rated turn. Where none is rated, the row's label is that of the last reply."""
        if isinstance(fields["messages"], str) and chat.is_transcript(fields["messages"]):
            fields.put("completion", fields["messages"], like="messages")
            fields.hide("messages")
            return self._single(fields)
        log = ChatLog(fields, only_replies_linked=self.learned.only_replies_linked)
        tree, signals = log.tree, self.settings.signals or []
        family = "ShareGPT rows" if tree.raw and "from" in tree.raw[0] else "messages"
        if self.use == "prompts":
            return family, list(log.branches(tree.leaves(), as_prompts=True))
        joined = self.feedback.of_turns(tree, fields.seen) if self.feedback else {}
        if self.feedback and not joined:
            self.feedback.label(fields, tree)
        labels = {at: self._read_label(fields, joined.get(at, tree.rating(at))) for at in tree.replies}
        ratings = {at: label for at, label in labels.items() if label != UNRATED}
        name = RATED_TURNS
        found: list[Found] = [TIE for label in ratings.values() if label == TIE]
        examples = list(log.rated(ratings, covers_exchange=self.settings.rating_covers == "exchange"))
        has_signal = bool(signals) and any(signal.kind in signals for signal in signals_in(tree))
        if not ratings and (fields.filled("label") or not has_signal):
            how, verdict = self._verdict(fields)
            name = f"{family} {how}"
            if isinstance(verdict, Dropped):
                found = [verdict]
            elif verdict is None:
                found = list(log.branches(tree.leaves(), whole=True))
            else:
                ratings = {log.labelled_end(): verdict if isinstance(verdict, bool) else TIE}
                found = [_judged(example, verdict) for example in log.branches(list(ratings))]
        examples += log.signalled(ratings, signals)
        fields.seen["label", True] += name == RATED_TURNS
        if self.use == "pairs":  # replies to the same context make pairs
            return name, [*found, *(_judged(example, float(example.desirable)) for example in examples)]
        return name, [*found, *examples]


def _judged(example: Example, verdict: bool | float | None) -> Example | Scored:
    if verdict is None or isinstance(verdict, bool):
        return example._replace(desirable=verdict is not False)
    return Scored([example], [verdict], complete=False)


def _finished(item: Any, fields: Fields, kwargs: dict[str, Any] | None, pictures: RowImages) -> Any:
    """Return the item with the row's template arguments and images."""
    if isinstance(item, Scored):
        return item._replace(examples=[_finished(example, fields, kwargs, pictures) for example in item.examples])
    if isinstance(item, Dropped):
        return item
    item = pictures.placed_in(item)
    turns = [turn for reply in item.completions if isinstance(reply, list) for turn in reply]
    arguments = [call["function"]["arguments"] for turn in turns for call in turn.get("tool_calls", ())]
    if any(isinstance(given, dict) and None in given.values() for given in arguments):
        fields.remark(
            "a tool call has a null argument, which is trained as it stands. If `datasets` or pandas added it when "
            "they wrote the file, have them write Parquet"
        )
    return item._replace(template_kwargs=kwargs) if kwargs else item


def _need(fields: Fields, *names: str) -> list[Any]:
    for name in names:
        if name not in fields:
            raise Missing(name)
    return [fields[name] for name in names]


def _is_log(fields: Fields) -> bool:
    """Whether `messages` already ends in the reply, so that a column which repeats it is not another turn."""
    if "messages" not in fields:
        return False
    with fields.reading("messages") as value:
        turns = decoded(value)
        return isinstance(turns, list) and any(turn["role"] == "assistant" for turn in chat.read_turns(turns[-1:]))


def _family(fields: Fields, reply: str) -> str:
    """The format's name, for the user to check. Nothing is read differently because of it."""
    if "prompt" in fields:
        return "TRL conversational" if isinstance(fields["prompt"], list) else "TRL plain"
    if fields.filled("messages"):
        with fields.reading("messages") as value:
            return "ShareGPT" if any("from" in turn for turn in logged_messages(value)) else "conversational"
    if "instruction" in fields or "input" in fields:
        return "Alpaca" if "instruction" in fields else "input and output"
    if isinstance(fields[reply], str) and chat.is_transcript(fields[reply]):
        return "transcript"
    return "question and answer" if "question" in fields else "TRL implicit"
