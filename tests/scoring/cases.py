"""Models and rows on which the scoring paths are compared. It needs no package that only the tests need."""

import numpy as np
import torch

from lit_align._core.batch import Completion, Prompt
from tests import tiny

WINDOW = {"sliding_window": 7}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": WINDOW,
    "gemma": {},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.0},
    "gemma3_text": MIXED | {"final_logit_softcapping": 1.0},
    "phi": {},
    "phi3": WINDOW,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {},
    "mixtral": {"router_aux_loss_coef": 0.0},
}


def completion(rng, length):
    scored = rng.random(length) < 0.8
    scored[0] = True
    return Completion(rng.integers(3, tiny.VOCAB, length), scored)


def requests(seed=0):
    """A shared system prompt, a repeated prompt and row, a prompt inside another, and one-token edges."""
    rng = np.random.default_rng(seed)
    system = rng.integers(3, tiny.VOCAB, 12)
    prompts = [np.concatenate([system, rng.integers(3, tiny.VOCAB, n)]) for n in (9, 1, 0)] + [system[:1]]
    prompts = [Prompt(ids) for ids in prompts]
    main = [(p, completion(rng, n)) for p, n in zip([*prompts, prompts[0]], (14, 1, 5, 9, 3), strict=True)]
    return [*main, main[0]], [(p, completion(rng, 10)) for p in prompts]


def with_gradients(scorer, model, main, detached):
    model.zero_grad()
    result = scorer.score(model, main, detached)
    assert not result.detached.requires_grad
    (result.main * torch.linspace(-1, 2, len(main), device=scorer.device)).sum().backward()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    return torch.cat([result.main.detach(), result.detached]), gradients
