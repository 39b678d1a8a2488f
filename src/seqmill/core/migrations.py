"""How to read the run folders, checkpoints and model folders that earlier releases stored.

There are two ways to keep old files working, and `tests/stored` checks both:

- For a new recipe key, add an entry to `ADDED_KEYS`.
- For any other change to what is stored, append a migration to the format at the end of this file,
  which raises its version, and store new runs with `tests/stored/make_runs.py`.

Migrations act in memory. Only a run that goes on training writes files in the present formats.
"""

from typing import NamedTuple

from seqmill.core.registry import BUILT_IN_SINCE_FORMAT_2, outside_tasks
from seqmill.recipe.sources import Settings
from seqmill.utils.formats import Content, StoredFormat


class AddedKey(NamedTuple):
    """A recipe key that older runs lack, with the value under which they behave as they did."""

    key: str
    # None stands for the key's default, so it suits only a key whose default is None too.
    old_value: object
    tasks: tuple[str, ...] = ()  # The tasks that gained the key, if not all of them.
    # A key of the same section, for a section that only some tasks use, outside ones among them.
    beside: str | None = None


ADDED_KEYS: list[AddedKey] = [
    AddedKey("valid.language", None, tasks=("seq2seq", "mask_predict")),
    AddedKey("valid.overlap", 0.0, tasks=("causal_lm",)),
    AddedKey("data.overlong", "auto", tasks=("causal_lm",)),
    *(
        AddedKey(f"data.columns.{key}", None, tasks=("causal_lm",))
        for key in ("prompt", "response", "messages", "system")
    ),
    AddedKey("optim.generator_delay", 0, tasks=("maskgan",)),
    AddedKey("data.overlong", "drop", beside="data.max_ratio"),
    AddedKey("data.overlong", "drop", tasks=("songnet",)),
    AddedKey("data.train.encoding", None),
    AddedKey("data.valid.encoding", None),
    AddedKey("data.format", None, beside="data.deduplicate"),
    AddedKey("data.separator", None, tasks=("causal_lm", "bert", "songnet", "elmo", "maskgan")),
    AddedKey("train.fixed_shapes", "auto"),
    AddedKey("train.compile", "auto"),
    AddedKey("log.trackers", None),
    *(AddedKey(f"model.lora.{key}", None) for key in ("rank", "alpha", "targets")),
    AddedKey("model.lora.base_precision", "auto"),
    AddedKey("data.strict", False, beside="data.deduplicate"),
    AddedKey("loss.distil", 0.0, tasks=("rerank",)),
    AddedKey("model.start", "random", tasks=("seq2seq", "causal_lm", "bert")),
    AddedKey("model.start_tokens", None, tasks=("seq2seq", "causal_lm", "bert")),
    AddedKey("data.divide_train", False, tasks=("rerank",)),
    *(
        AddedKey(f"data.{key}", None, tasks=("rerank",))
        for key in (
            *("columns.query_id", "columns.query", "columns.doc_id", "columns.text"),
            *("delimiter", "quoted"),
        )
    ),
]

# Format 1 could name a built-in task by its class path, which changes whenever its module moves.
_TASK_BY_FORMAT_1_PATH = {
    "seqmill.tasks.seq2seq.task:Seq2Seq": "seq2seq",
    "seqmill.tasks.causal_lm.task:CausalLm": "causal_lm",
    "seqmill.tasks.bert.task:Bert": "bert",
    "seqmill.tasks.rerank.task:Rerank": "rerank",
    "seqmill.tasks.songnet.task:SongNet": "songnet",
    "seqmill.tasks.elmo.task:Elmo": "elmo",
    "seqmill.tasks.maskgan.task:MaskGan": "maskgan",
    "seqmill.tasks.mask_predict.task:MaskPredict": "mask_predict",
}


def pin_added_keys(recipe: Settings) -> Settings:
    """Return a stored recipe with the old value of each key that has been added since.

    A stored recipe lists every key that its release had, so a key that it lacks is a later one.
    """
    pinned = dict(recipe)
    for added in ADDED_KEYS:
        is_for_task = not added.tasks or recipe.get("task") in added.tasks
        has_section = added.beside is None or added.beside in pinned
        if is_for_task and has_section:
            pinned.setdefault(added.key, added.old_value)
    return pinned


def with_plain_task_name(content: Content) -> Content:
    """Return a recipe or a model's config whose `task`, if it is a format 1 path, is its name."""
    if name := _TASK_BY_FORMAT_1_PATH.get(str(content.get("task"))):
        return content | {"task": name}
    return content


def _task_1_to_2(content: Content) -> Content:
    """Name a built-in task plainly, and one from outside by its class if it has lost its name."""
    name = content.get("task")
    if name in BUILT_IN_SINCE_FORMAT_2:
        return content | {"task": outside_tasks().get(name, "YOUR_MODULE:YOUR_CLASS")}
    return with_plain_task_name(content)


def _checkpoint_1_to_2(index: Content) -> Content:
    """Name the task plainly, and add `chosen_by`, of which format 1 kept no record."""
    identity = index["identity"]
    changes = {"recipe": _task_1_to_2(identity["recipe"]), "chosen_by": {}}
    return index | {"identity": identity | changes}


# These migrations take `recipe.yaml`, by dotted key; its version is in `seqmill-run.json`. A crash
# can leave a new recipe beside the old version, so they must leave a migrated recipe as it is.
RUN_FOLDER = StoredFormat(_task_1_to_2)
# These take `checkpoint.json`. The `config.json` beside it has a version of its own.
CHECKPOINT = StoredFormat(_checkpoint_1_to_2)
# These take `config.json`.
MODEL_FOLDER = StoredFormat(_task_1_to_2)
