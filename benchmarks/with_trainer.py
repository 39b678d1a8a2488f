"""transformers' Trainer, with length grouping and fused AdamW."""

from runs import clock
from workloads import WARM_UP


def rate(data, folder, workload, updates, passes):
    """Real target tokens a second, with the tokenizer of `folder`/run."""
    import transformers as hf

    file = str(folder / "run/model/tokenizer.json")
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>")
    sources, targets = (
        [[*ids, 2] for ids in tokenizer(text.split("\n")[:-1])["input_ids"]]
        for text in ((data / name).read_text("utf-8") for name in ("train.en", "train.de"))
    )
    pairs = [
        {"input_ids": source, "labels": target}
        for source, target in zip(sources, targets, strict=True)
    ]
    target_tokens = sum(map(len, targets))
    sentences = passes * round(workload.batch_tokens * len(pairs) / target_tokens / passes)
    sizes = {
        "layers": workload.layers,
        "attention_heads": workload.heads,
        "ffn_dim": workload.ffn,
        "layerdrop": 0.0,
    }
    model = hf.M2M100ForConditionalGeneration(
        hf.M2M100Config(
            vocab_size=workload.vocabulary,
            d_model=workload.width,
            dropout=workload.dropout,
            attention_dropout=0.0,
            use_cache=False,
            **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        )
    )
    pad = hf.DataCollatorForSeq2Seq(tokenizer)
    order, ends = [], []

    def collate(examples):
        from transformers.models.m2m_100.modeling_m2m_100 import shift_tokens_right

        batch = pad(examples)
        batch["decoder_input_ids"] = shift_tokens_right(batch["labels"], 1, 2)
        return batch

    class Sampled(hf.Trainer):
        """Its epoch begins with the longest sentences, so take batches from all through it."""

        def _get_train_sampler(self, *arguments):
            whole = list(super()._get_train_sampler(*arguments))
            count, wanted = len(whole) // sentences, WARM_UP + updates
            starts = [(2 * n + 1) * count // (2 * updates) * sentences for n in range(updates)]
            starts = (starts[:WARM_UP] + starts)[:wanted]
            order[:] = [index for start in starts for index in whole[start : start + sentences]]
            return order

    arguments = hf.TrainingArguments(
        output_dir=str(folder / "trainer"),
        per_device_train_batch_size=sentences // passes,
        gradient_accumulation_steps=passes,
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
    trainer = Sampled(model, arguments, collate, pairs, callbacks=[clock(ends)])
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    tokens = sum(len(targets[index]) for index in order[WARM_UP * sentences :])

    return tokens / (ends[-1] - ends[WARM_UP - 1])
