"""The flags that several commands share."""

from typing import Any

RUN_SETTINGS = ("val_every", "save_every", "keep_last", "keep_best")


def add_run_settings(parser: Any) -> None:
    """Add the settings on which only `fit` acts. They are in a run's config.yaml, so every command takes them."""
    add = parser.add_argument
    add("--val_every", type=int | None, help="Validate every N optimizer steps, in place of after each epoch.")
    add("--save_every", type=int | None, help="Save a checkpoint every N optimizer steps, in place of each half hour.")
    add("--keep_last", type=int, default=1, help="How many of the latest checkpoints stay. (default: 1)")
    add(
        "--keep_best",
        type=str | None,
        help="A metric, such as val/loss or val/rewards/auroc. The checkpoint that is best by it is kept, and becomes "
        "model/ and the subject of the report.",
    )


def add_checkpoint(parser: Any, purpose: str = "take the weights from") -> None:
    """Add the flags that name a checkpoint."""
    parser.add_argument("--ckpt_path", type=str | None, help=f"The checkpoint to {purpose}: a path, `last` or `best`.")
    parser.add_argument("--weights_only", type=bool | None, help="false trusts any object in the checkpoint.")


SAMPLING = {
    "n": (int, 4, "Replies to each prompt."),
    "judge": (
        str,
        None,
        "A classifier, a reward model, the import path of f(prompts, replies), or a server's address.",
    ),
    "judge_label": (str, None, "The classifier's label that means good."),
    "judge_model": (str, None, "The name of the language model behind the judge's address."),
    "judge_rubric": (str, None, "What that model grades a reply by."),
    "server": (str, None, "The address of an OpenAI-compatible server that generates the replies."),
    "server_model": (str, None, "The model's name on that server."),
    "max_new_tokens": (int, 256, "The longest reply."),
    "temperature": (float, 1.0, "Lower gives likelier replies."),
    "top_p": (float, 1.0, "Draw from the likeliest tokens that sum to this."),
    "batch_tokens": (int, 16384, "The most tokens in a batch's prompts and replies together."),
}


def add_sampling(parser: Any) -> None:
    """Add the flags that say how replies are sampled and judged."""
    for name, (kind, default, text) in SAMPLING.items():
        parser.add_argument(f"--{name}", type=kind, default=default, help=text)
