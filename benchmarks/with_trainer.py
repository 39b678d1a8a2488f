"""Training with transformers' Trainer, with length grouping and fused AdamW."""

from harness import read_lines, update_clock
from workloads import WARM_UP

PAD = 1
EOS = 2


def read_pairs(data, tokenizer):
    """Return Multi30k's training pairs as the Trainer's rows, each side ended by an EOS token."""
    sources = tokenizer(read_lines(data / "train.en"))["input_ids"]
    targets = tokenizer(read_lines(data / "train.de"))["input_ids"]
    return [
        {"input_ids": [*source, EOS], "labels": [*target, EOS]}
        for source, target in zip(sources, targets, strict=True)
    ]


def build_model(workload):
    """Return a new pre-norm Transformer of the workload's shape."""
    import transformers as hf

    sizes = {
        "layers": workload.layers,
        "attention_heads": workload.heads,
        "ffn_dim": workload.ffn,
        "layerdrop": 0.0,
    }
    return hf.M2M100ForConditionalGeneration(
        hf.M2M100Config(
            vocab_size=workload.vocabulary,
            d_model=workload.width,
            dropout=workload.dropout,
            attention_dropout=0.0,
            use_cache=False,
            **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        )
    )


def training_speed(data, folder, workload, updates):
    """Train with the tokenizer of `folder`/run, and return the real target tokens a second."""
    import transformers as hf
    from transformers.models.m2m_100.modeling_m2m_100 import shift_tokens_right

    file = str(folder / "run/model/tokenizer.json")
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>")
    pairs = read_pairs(data, tokenizer)
    target_tokens = sum(len(pair["labels"]) for pair in pairs)
    micro_batches = workload.micro_batches
    micro_batch_size = round(workload.batch_tokens * len(pairs) / target_tokens / micro_batches)
    batch_size = micro_batches * micro_batch_size
    pad = hf.DataCollatorForSeq2Seq(tokenizer)
    order, end_times = [], []

    def collate(examples):
        batch = pad(examples)
        batch["decoder_input_ids"] = shift_tokens_right(batch["labels"], PAD, EOS)
        return batch

    class Sampled(hf.Trainer):
        """A Trainer that samples its whole epoch, since that begins with the longest sentences."""

        def _get_train_sampler(self, *arguments):
            epoch = list(super()._get_train_sampler(*arguments))
            batches = len(epoch) // batch_size
            starts = [(2 * n + 1) * batches // (2 * updates) * batch_size for n in range(updates)]
            order.clear()
            for start in starts[:WARM_UP] + starts:
                order.extend(epoch[start : start + batch_size])
            return order

    arguments = hf.TrainingArguments(
        output_dir=str(folder / "trainer"),
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=micro_batches,
        train_sampling_strategy="group_by_length",
        max_steps=WARM_UP + updates,
        learning_rate=1e-3,
        label_smoothing_factor=0.1,
        optim="adamw_torch_fused",
        use_cpu=workload.device == "cpu",
        bf16=workload.device == "cuda",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Sampled(
        build_model(workload), arguments, collate, pairs, callbacks=[update_clock(end_times)]
    )
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    tokens = sum(len(pairs[index]["labels"]) for index in order[WARM_UP * batch_size :])
    return tokens / (end_times[-1] - end_times[WARM_UP - 1])
