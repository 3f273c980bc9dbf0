"""The commands, and the flags that each has beside the settings. It imports no large library, for `--help`."""

from typing import NamedTuple


class Flag(NamedTuple):
    """An option of a command."""

    kind: type
    help: str
    default: object = None
    required: bool = False
    is_switch: bool = False  # it takes no value


class Command(NamedTuple):
    """A command's line in the help, and its own flags. The function of its name in `commands.py` runs it."""

    summary: str
    flags: dict[str, Flag]


# Only `fit` acts on these. They are in a run's config.yaml, so every command takes them.
RUN_SETTINGS = {
    "val_every": Flag(int, "Validate every N optimizer steps, in place of after each epoch."),
    "save_every": Flag(int, "Save a checkpoint every N optimizer steps, in place of each half hour."),
    "keep_last": Flag(int, "How many of the latest checkpoints stay.", 1),
    "keep_best": Flag(
        str,
        "A metric, such as val/loss or val/rewards/auroc. The checkpoint that is best by it is kept, and becomes "
        "model/ and the subject of the report.",
    ),
}
SAMPLING = {
    "n": Flag(int, "Replies to each prompt.", 4),
    "judge": Flag(
        str,
        "A classifier, a reward model, the import path of f(prompts, replies), a server's address, or `labels` for a "
        "rater that learns from those of data.train.",
    ),
    "judge_label": Flag(str, "The classifier's label that means good."),
    "judge_model": Flag(str, "The name of the language model behind the judge's address."),
    "judge_rubric": Flag(str, "What that model grades a reply by."),
    "server": Flag(str, "The address of an OpenAI-compatible server that generates the replies."),
    "server_model": Flag(str, "The model's name on that server."),
    "max_new_tokens": Flag(int, "The longest reply.", 256),
    "temperature": Flag(float, "Lower gives likelier replies.", 1.0),
    "top_p": Flag(float, "Draw from the likeliest tokens that sum to this.", 1.0),
    "batch_tokens": Flag(int, "The most tokens in a batch's prompts and replies together.", 16384),
}
_CHECKPOINT = {
    "ckpt_path": Flag(str, "The checkpoint to go on from: a path, `last` or `best`."),
    "weights_only": Flag(bool, "false trusts any object in the checkpoint."),
}
_EVALUATION = _CHECKPOINT | {"verbose": Flag(bool, "Print the metrics.", True)}
_CONTINUES = "The same command continues after a stop."

COMMANDS = {
    "fit": Command("Train, export the model, and report whether it got better.", RUN_SETTINGS | _CHECKPOINT),
    "inspect": Command(
        "Show what would be trained on. Loads the tokenizer and no weights.",
        {
            "json": Flag(bool, "Print JSON, for programs.", is_switch=True),
            "dump": Flag(str, "Write the kept training examples here, as JSONL."),
        },
    ),
    "validate": Command("Log the metrics of data.val.", _EVALUATION),
    "test": Command("Log the metrics of data.test.", _EVALUATION),
    "predict": Command(
        "Write each row's reward, to find wrong labels.",
        _CHECKPOINT | {"output": Flag(str, "The file to write. By default predictions.jsonl in the run folder.")},
    ),
    "export": Command(
        "Turn a checkpoint of any strategy, or an adapter, into a Hugging Face folder.",
        {
            **_CHECKPOINT,
            "output": Flag(str, "The folder to write.", required=True),
            "merge": Flag(bool, "Merge a LoRA adapter into its model.", is_switch=True),
            "dtype": Flag(str, "bfloat16, float16 or float32. By default the starting model's."),
        },
    ),
    "compare": Command(
        "Report whether model.policy is better than model.reference, on data.test.",
        {"output": Flag(str, "The report's folder. By default a new run folder.")},
    ),
    "sample": Command(
        "Generate replies to the prompts of data.train, and score them as new training rows.",
        {"output": Flag(str, f"The JSONL file to write. {_CONTINUES}", required=True)} | SAMPLING,
    ),
    "rounds": Command(
        "Sample, train and judge, for several rounds on the model's own replies.",
        {
            "rounds": Flag(int, "The most rounds. They stop at the first that is worse.", 3),
            "output": Flag(str, f"The folder of the rounds. {_CONTINUES}"),
            **SAMPLING,
        },
    ),
    "sweep": Command(
        "Run fit for each point of a grid of settings, and rank the runs.",
        {
            "grid": Flag(str, "Config keys and their values, as in '{model.loss.beta: [0.1, 0.5]}', or a YAML file."),
            "output": Flag(str, f"The sweep's folder. {_CONTINUES}"),
        },
    ),
    "cache": Command(
        "Show or clear the stored tokens and reference scores.",
        {"prune": Flag(float, "Remove what was last used over this many days ago. 0 removes all.")},
    ),
}
OF_MANY_RUNS = ("rounds", "sweep")  # they pass the settings on to the commands that they start
