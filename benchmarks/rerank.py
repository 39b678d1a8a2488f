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
from pathlib import Path

from runs import apart, clock, parser_for, spread, training_rows

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
GROUP, QUERIES_AN_UPDATE, WARM_UP, UPDATES, RANKED = 4, 4, 1, 6, (3, 50)
# The peer's attention dropout, and the passes that it makes an update in.
TRAINERS = {"its own settings": (0.1, 1), "no attention dropout, 4 passes": (0.0, 4)}
BATCH_SIZES = (32, 8)


def pick(data):
    """Groups to train on, each with its positive first; and queries with candidates to rank."""
    from transformers import AutoTokenizer

    from seqmill.data.retrieval import bm25
    from seqmill.data.retrieval.qrels import read_qrels
    from seqmill.data.retrieval.records import read_queries

    queries, docs = (read_queries([data / x], "utf-8", None) for x in ("queries.tsv", "docs.tsv"))
    qrels, count = read_qrels([data / "qrels.txt"], "utf-8"), AutoTokenizer.from_pretrained(MODEL)
    groups, ranked = [], []
    for query, found in bm25.retrieve([data / "docs.tsv"], "utf-8", queries, 60).items():
        fit = [
            x for x in found if len(count(queries[query], docs[x], verbose=False).input_ids) <= 512
        ]
        relevant = [x for x in fit if qrels[query].get(x, 0) > 0]
        others = [x for x in fit if x not in relevant][: GROUP - 1]
        groups += [(queries[query], [docs[x] for x in (relevant[0], *others)])] if relevant else []
        ranked.append((queries[query], [docs[x] for x in fit[: RANKED[1]]]))
        if len(groups) == QUERIES_AN_UPDATE * (WARM_UP + UPDATES):
            return groups, ranked[: RANKED[0]]


def we_train(groups, folder):
    import seqmill
    from seqmill.utils.messages import quiet

    names = [
        (q, f"{q}-{n}", text) for q, (_, own) in enumerate(groups) for n, text in enumerate(own)
    ]
    files = {
        "queries": [f"{q}\t{text}" for q, (text, _) in enumerate(groups)],
        "docs": [f"{name}\t{text}" for _, name, text in names],
        "qrels": [f"{q} 0 {q}-0 1" for q in range(len(groups))],
        "train": [f"{q} {name}" for q, name, _ in names],
    }
    settings = {"task": "rerank", "model.init": MODEL, "out": Path(folder, "run"), "log.every": 1}
    settings |= {"loss.negatives": GROUP - 1, "train.batch_examples": QUERIES_AN_UPDATE}
    for name, lines in files.items():
        settings[f"data.{name}"] = Path(folder, name)
        Path(folder, name).write_text("\n".join(lines))
    with quiet():
        run = seqmill.train(
            settings, {"train.epochs": 1, "train.shuffle": False, "train.device": "cpu"}
        )
    rows = training_rows(run.path)[WARM_UP:]
    return GROUP * sum(row["examples"] for row in rows) / sum(row["seconds"] for row in rows)


def they_train(groups, folder, attention_dropout, passes):
    import datasets
    import torch
    import transformers as hf
    from sentence_transformers import cross_encoder as st

    hf.logging.disable_progress_bar()
    own = {"attention_probs_dropout_prob": attention_dropout}
    model, ends = st.CrossEncoder(MODEL, device="cpu", config_kwargs=own), []
    rows = [
        {"query": query, "document": text, "label": float(n == 0)}
        for query, texts in groups
        for n, text in enumerate(texts)
    ]

    size = GROUP * QUERIES_AN_UPDATE
    # In order of length within an update, so that its passes need the least padding.
    rows = [
        x
        for n in range(0, len(rows), size)
        for x in sorted(rows[n : n + size], key=lambda x: len(x["document"]))
    ]

    def in_order(dataset, batch_size, **_):
        return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, False)

    arguments = st.CrossEncoderTrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=size // passes,
        gradient_accumulation_steps=passes,
        batch_sampler=in_order,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    loss, table = st.losses.BinaryCrossEntropyLoss(model), datasets.Dataset.from_list(rows)
    with contextlib.redirect_stdout(io.StringIO()):
        st.CrossEncoderTrainer(model, arguments, table, loss=loss, callbacks=[clock(ends)]).train()
    return UPDATES * size / (ends[-1] - ends[WARM_UP - 1])


def ranking_rates(ranked):
    import transformers as hf
    from sentence_transformers import CrossEncoder

    import seqmill

    hf.logging.disable_progress_bar()
    ours, theirs = seqmill.load(MODEL, device="cpu"), CrossEncoder(MODEL, device="cpu")
    pairs = [(query, text) for query, texts in ranked for text in texts]

    def rate(work):
        started = time.perf_counter()
        work()
        return len(pairs) / (time.perf_counter() - started)

    ours.rerank(pairs[0][0], ranked[0][1][:8])
    theirs.predict(pairs[:8])
    others = [
        rate(lambda size=size: theirs.predict(pairs, batch_size=size)) for size in BATCH_SIZES
    ]
    return rate(lambda: [ours.rerank(*item) for item in ranked]), *others


def main():
    parser = parser_for(__doc__, "cranfield")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    (groups, ranked), ratios = apart(pick, arguments.data), {}
    for number in range(1, arguments.rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            ours = apart(we_train, groups, folder)
            rates = {
                f"training, {name}": (ours, apart(they_train, groups, folder, *options))
                for name, options in TRAINERS.items()
            }
        ours, *others = apart(ranking_rates, ranked)
        for size, theirs in zip(BATCH_SIZES, others, strict=True):
            rates[f"re-ranking, batches of {size}"] = ours, theirs
        print(f"Round {number}, in pairs/s: seqmill, and CrossEncoder")
        for name, (ours, theirs) in rates.items():
            print(f"  {name:<42}{ours:>7.1f}{theirs:>7.1f}", flush=True)
            ratios.setdefault(name, []).append(ours / theirs)
    for name, values in ratios.items():
        print(f"{name}: {spread(values)}")
    print("The targets are 1.5x in training, and over 1x in re-ranking")


if __name__ == "__main__":
    main()
