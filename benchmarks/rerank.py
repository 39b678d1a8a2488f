"""Pairs a second in training and in re-ranking, in turn with sentence-transformers' CrossEncoder.

    python benchmarks/rerank.py DATA [--rounds 3]

DATA is the folder that holds cranfield/. The model is cross-encoder/ms-marco-MiniLM-L6-v2, in fp32
on the CPU. The pairs are BM25's candidates that fit in 512 tokens. In training, each query has one
positive and three negatives, and both sides make updates of 16 pairs with fused AdamW.
The peer's trainer needs `pip install datasets`.
"""

import contextlib
import io
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import (
    add_rounds,
    in_new_process,
    make_parser,
    median_and_range,
    quiet,
    training_rows,
    update_clock,
)

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
GROUP = 4  # A query is trained on with this many documents.
QUERIES_AN_UPDATE = 4
WARM_UP = 1  # These first updates are not timed.
UPDATES = 6
RANKED_QUERIES = 3
RANKED_DEPTH = 50
# Each of the peer's set-ups has an attention dropout and a number of micro-batches an update.
TRAINERS = {"its own settings": (0.1, 1), "no attention dropout, 4 passes": (0.0, 4)}
BATCH_SIZES = (32, 8)


def pick_pairs(data):
    """Return (query, documents) groups to train on, positive first, and such groups to rank."""
    from transformers import AutoTokenizer

    from seqmill.data.retrieval import bm25
    from seqmill.data.retrieval.qrels import read_qrels
    from seqmill.data.retrieval.records import RecordFiles
    from seqmill.data.tables.columns import ReadOptions

    queries = RecordFiles("query", [data / "queries.tsv"]).texts()
    docs = RecordFiles("doc", [data / "docs.tsv"]).texts()
    qrels = read_qrels([data / "qrels.txt"], ReadOptions())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    groups, ranked = [], []
    for query, candidates in bm25.retrieve(
        RecordFiles("doc", [data / "docs.tsv"]), queries, 60
    ).items():
        fitting = [
            doc
            for doc in candidates
            if len(tokenizer(queries[query], docs[doc], verbose=False).input_ids) <= 512
        ]
        relevant = [doc for doc in fitting if qrels[query].get(doc, 0) > 0]
        negatives = [doc for doc in fitting if doc not in relevant][: GROUP - 1]
        if relevant:
            groups.append((queries[query], [docs[doc] for doc in (relevant[0], *negatives)]))
        ranked.append((queries[query], [docs[doc] for doc in fitting[:RANKED_DEPTH]]))
        if len(groups) == QUERIES_AN_UPDATE * (WARM_UP + UPDATES):
            return groups, ranked[:RANKED_QUERIES]


def seqmill_training_speed(groups, folder):
    """Train on the groups with seqmill, and return the pairs a second."""
    import seqmill

    files = {"queries": [], "docs": [], "qrels": [], "train": []}
    for query_id, (query, texts) in enumerate(groups):
        files["queries"].append(f"{query_id}\t{query}")
        files["qrels"].append(f"{query_id} 0 {query_id}-0 1")
        for place, text in enumerate(texts):
            files["docs"].append(f"{query_id}-{place}\t{text}")
            files["train"].append(f"{query_id} {query_id}-{place}")
    settings = {
        "task": "rerank",
        "model.init": MODEL,
        "out": Path(folder, "run"),
        "loss.negatives": GROUP - 1,
        "train.batch_examples": QUERIES_AN_UPDATE,
        "train.epochs": 1,
        "train.shuffle": False,
        "train.device": "cpu",
        "log.every": 1,
    }
    for name, lines in files.items():
        settings[f"data.{name}"] = Path(folder, name)
        Path(folder, name).write_text("\n".join(lines))
    with quiet():
        run = seqmill.train(settings)
    rows = training_rows(run.path)[WARM_UP:]
    return GROUP * sum(row["examples"] for row in rows) / sum(row["seconds"] for row in rows)


def labelled_pairs(groups):
    """Return the peer's rows. Each update's are in order of length, so as to need least padding."""
    rows = []
    for start in range(0, len(groups), QUERIES_AN_UPDATE):
        update = [
            {"query": query, "document": text, "label": float(place == 0)}
            for query, texts in groups[start : start + QUERIES_AN_UPDATE]
            for place, text in enumerate(texts)
        ]
        rows += sorted(update, key=lambda row: len(row["document"]))
    return rows


def peer_training_speed(groups, folder, attention_dropout, micro_batches):
    """Train on the groups with sentence-transformers, and return the pairs a second."""
    import datasets
    import torch
    import transformers as hf
    from sentence_transformers import cross_encoder as st

    hf.logging.disable_progress_bar()
    config = {"attention_probs_dropout_prob": attention_dropout}
    model = st.CrossEncoder(MODEL, device="cpu", config_kwargs=config)
    size = GROUP * QUERIES_AN_UPDATE

    def in_order(dataset, batch_size, **_):
        return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, False)

    arguments = st.CrossEncoderTrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=size // micro_batches,
        gradient_accumulation_steps=micro_batches,
        batch_sampler=in_order,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    loss = st.losses.BinaryCrossEntropyLoss(model)
    table = datasets.Dataset.from_list(labelled_pairs(groups))
    end_times = []
    callbacks = [update_clock(end_times)]
    with contextlib.redirect_stdout(io.StringIO()):
        st.CrossEncoderTrainer(model, arguments, table, loss=loss, callbacks=callbacks).train()
    return UPDATES * size / (end_times[-1] - end_times[WARM_UP - 1])


def ranking_speeds(ranked):
    """Return seqmill's pairs a second in re-ranking, and the peer's for each batch size."""
    import transformers as hf
    from sentence_transformers import CrossEncoder

    import seqmill

    hf.logging.disable_progress_bar()
    model = seqmill.load(MODEL, device="cpu")
    peer = CrossEncoder(MODEL, device="cpu")
    pairs = [(query, text) for query, texts in ranked for text in texts]

    def speed_of(work):
        started = time.perf_counter()
        work()
        return len(pairs) / (time.perf_counter() - started)

    first_query, first_texts = ranked[0]
    model.rerank(first_query, first_texts[:8])
    peer.predict(pairs[:8])
    peer_speeds = {
        size: speed_of(partial(peer.predict, pairs, batch_size=size)) for size in BATCH_SIZES
    }
    return speed_of(lambda: [model.rerank(query, texts) for query, texts in ranked]), peer_speeds


def main():
    """Print each round's speeds, and then seqmill's lead in each comparison."""
    parser = make_parser(__doc__, "cranfield")
    add_rounds(parser)
    arguments = parser.parse_args()
    groups, ranked = in_new_process(pick_pairs, arguments.data)
    ratios = {}
    for number in range(1, arguments.rounds + 1):
        speeds = {}
        with tempfile.TemporaryDirectory() as folder:
            speed = in_new_process(seqmill_training_speed, groups, folder)
            for name, options in TRAINERS.items():
                peer_speed = in_new_process(peer_training_speed, groups, folder, *options)
                speeds[f"training, {name}"] = (speed, peer_speed)
        speed, peer_speeds = in_new_process(ranking_speeds, ranked)
        for size, peer_speed in peer_speeds.items():
            speeds[f"re-ranking, batches of {size}"] = (speed, peer_speed)
        print(f"Round {number}, in pairs/s: seqmill, and CrossEncoder")
        for name, (speed, peer_speed) in speeds.items():
            print(f"  {name:<42}{speed:>7.1f}{peer_speed:>7.1f}", flush=True)
            ratios.setdefault(name, []).append(speed / peer_speed)
    for name, values in ratios.items():
        print(f"{name}: {median_and_range(values)}")
    print("The targets are 1.5x in training, and over 1x in re-ranking")


if __name__ == "__main__":
    main()
