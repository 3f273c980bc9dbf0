"""A prompt as text, for people and for judges that take no conversation."""

import json
from typing import Any

from lit_align._core.images import MARK

PromptText = str | list[dict[str, Any]]


def prompt_text(prompt: PromptText) -> str:
    """Return the text of a plain prompt or a single turn, or else each turn behind its role."""
    if isinstance(prompt, str):
        return MARK.sub("[image]", prompt)
    if len(prompt) == 1:
        return _turn_text(prompt[0])
    return "\n\n".join(f"{turn['role']}: {_turn_text(turn)}" for turn in prompt)


def _turn_text(turn: dict[str, Any]) -> str:
    functions = [call["function"] for call in turn.get("tool_calls") or ()]
    calls = [f"calls {each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    return "\n".join(filter(None, [prompt_text(turn.get("content") or ""), *calls]))
