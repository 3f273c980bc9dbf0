"""Load a tokenizer, with the chat template that the user asks for and the tokens that it needs."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from lit_align._chat.templates import Template, TemplateError
from lit_align._core.errors import UserError
from lit_align._models.load import adapter_base, explained, find_file, for_base, is_name, locate, reading_options

_CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>system\nYou can call these tools:\n' + tools | map('tojson') | join('\n') + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first }}
        {{- '<tool_call>\n' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""

_ZEPHYR = r"""
{%- for message in messages %}
    {{- '<|' + message.role + '|>\n' + message.content + eos_token + '\n' }}
{%- endfor %}
{{- '<|assistant|>\n' if add_generation_prompt }}"""

# The templates that have a name, each with its special tokens.
NAMED = {"chatml": (_CHATML.lstrip(), ["<|im_start|>", "<|im_end|>"]), "zephyr": (_ZEPHYR.lstrip(), [])}


def load_tokenizer(source: Any, chat_template: str | None = None, **model_kwargs: Any) -> Any:
    """`source` is a name, a folder, a tokenizer, or a model that knows where it came from.

    A template that is given by name, or as a model that has it, may add tokens, and sets the end token.
    """
    if isinstance(source, nn.Module):
        source = getattr(source, "name_or_path", None)
        if not source:
            raise UserError("This model object does not say where it came from, so pass `tokenizer` too.")
    if is_name(source):
        tokenizer = _load(source, model_kwargs)
    else:
        tokenizer = source if chat_template is None else copy.deepcopy(source)
    if chat_template is None:
        return tokenizer
    if "{{" in chat_template or "{%" in chat_template:
        tokenizer.chat_template = chat_template
    elif Path(chat_template).is_file():
        tokenizer.chat_template = Path(chat_template).read_text(encoding="utf-8-sig")
    elif chat_template.lower() in NAMED:
        template, tokens = NAMED[chat_template.lower()]
        # A model that was pretrained with a start token does poorly without it.
        starts = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        _adopt(tokenizer, "{{- bos_token }}\n" * starts + template, tokens)
    else:
        _borrow(tokenizer, chat_template, for_base(model_kwargs))
    return tokenizer


def end_tokens(tokenizer: Any) -> list[int]:
    """The ids that end a trained reply: those of the chat template, then the end token of plain text."""
    stops: list[str] = []
    if tokenizer.chat_template:
        with suppress(TemplateError):  # then only plain text can have been trained
            stops = Template(tokenizer).stops
    ids = [*tokenizer.convert_tokens_to_ids(stops), tokenizer.eos_token_id]
    return [id for id in dict.fromkeys(ids) if id is not None]


def _load(source: Any, model_kwargs: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    if not find_file(source, "tokenizer_config.json", model_kwargs) and (base := adapter_base(source, model_kwargs)):
        source, model_kwargs = base
    name, options = locate(source, reading_options(model_kwargs))
    with explained("tokenizer of", source):
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
        # Where a processor has a template of its own, servers use that one. It prefers the last of these files.
        for file_name in ("chat_template.json", "processor_config.json"):
            if file := find_file(source, file_name, model_kwargs):
                tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template") or tokenizer.chat_template
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # transformers makes an empty one out of nothing
        raise UserError(f"'{source}' holds no tokenizer. Name one with model.tokenizer.")
    return tokenizer


def _borrow(tokenizer: Any, model: str, model_kwargs: dict[str, Any]) -> None:
    """Take another model's template, with those of its added tokens that the template writes."""
    try:
        lender = _load(model, model_kwargs)
    except UserError as error:
        raise UserError(
            f"model.chat_template is neither a Jinja template, a file, {' or '.join(NAMED)}, "
            f"nor a model that loads: {model!r}. {error}"
        ) from error
    if not lender.chat_template:
        raise UserError(f"model.chat_template names '{model}', which has no chat template. Name a chat model.")
    written = str(lender.chat_template)
    # A template may put a token together, as in '<|' + role + '|>'.
    for roles in ("user", "user assistant", "system user assistant", "user assistant tool assistant"):
        with suppress(TemplateError):
            written += Template(lender).text([{"role": role, "content": "Hi"} for role in roles.split()], opening=True)
    if "bos_token" in written and tokenizer.bos_token is None and lender.bos_token:
        tokenizer.add_special_tokens({"bos_token": lender.bos_token})
    by_variable = {
        str(token) for token in (lender.bos_token, lender.eos_token) if str(token) not in str(lender.chat_template)
    }
    added = [token for _, token in sorted(lender.added_tokens_decoder.items()) if token.content not in by_variable]
    used = [token for token in added if token.content.strip() and token.content in written]
    _adopt(tokenizer, lender.chat_template, used)


def _adopt(tokenizer: Any, template: Any, tokens: list[Any]) -> None:
    """`tokens` are the texts of special tokens, or `AddedToken`s."""
    from tokenizers import AddedToken

    tokens = [AddedToken(token, special=True) if isinstance(token, str) else token for token in tokens]
    tokenizer.add_tokens([token for token in tokens if token.content not in tokenizer.added_tokens_encoder])
    tokenizer.chat_template = template
    # Servers stop on the tokenizer's end token. A template that writes it by its variable must keep it.
    if "eos_token" not in str(template):
        with suppress(TemplateError):  # reported with the first conversation
            tokenizer.eos_token = Template(tokenizer).end
