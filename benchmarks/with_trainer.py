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


def load_tokenizer(folder):
    """Return the tokenizer of `folder`/run."""
    import transformers as hf

    file = str(folder / "run/model/tokenizer.json")
    return hf.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>")


def training_arguments(folder, workload, updates, **options):
    """Return the arguments of a Trainer that warms up, makes these updates and saves nothing."""
    import transformers as hf

    return hf.TrainingArguments(
        output_dir=str(folder / "trainer"),
        max_steps=WARM_UP + updates,
        learning_rate=1e-3,
        optim="adamw_torch_fused",
        use_cpu=workload.device == "cpu",
        bf16=workload.device == "cuda",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )


def training_speed(data, folder, workload, updates):
    """Train with the tokenizer of `folder`/run, and return the real target tokens a second."""
    import transformers as hf
    from transformers.models.m2m_100.modeling_m2m_100 import shift_tokens_right

    tokenizer = load_tokenizer(folder)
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

    arguments = training_arguments(
        folder,
        workload,
        updates,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=micro_batches,
        train_sampling_strategy="group_by_length",
        label_smoothing_factor=0.1,
    )
    trainer = Sampled(
        build_model(workload), arguments, collate, pairs, callbacks=[update_clock(end_times)]
    )
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    tokens = sum(len(pairs[index]["labels"]) for index in order[WARM_UP * batch_size :])
    return tokens / (end_times[-1] - end_times[WARM_UP - 1])


def language_model_speed(data, folder, workload, updates, context):
    """Train a GPT-2 on full windows of `data`/train.en, and return the tokens a second."""
    import torch
    import transformers as hf

    lines = load_tokenizer(folder)(read_lines(data / "train.en"))["input_ids"]
    stream = torch.tensor([token for line in lines for token in (*line, EOS)])
    windows = stream.unfold(0, context, context)
    batch_size = workload.batch_tokens // context
    count = (WARM_UP + updates) * batch_size
    chosen = windows[torch.arange(count) % len(windows)]
    rows = [{"input_ids": window, "labels": window} for window in chosen]
    config = hf.GPT2Config(
        vocab_size=workload.vocabulary,
        n_positions=context,
        n_embd=workload.width,
        n_layer=workload.layers,
        n_head=workload.heads,
        n_inner=workload.ffn,
        activation_function="gelu_pytorch_tanh",
        resid_pdrop=workload.dropout,
        embd_pdrop=workload.dropout,
        attn_pdrop=0.0,
        bos_token_id=EOS,
        eos_token_id=EOS,
        use_cache=False,
    )
    end_times = []
    trainer = hf.Trainer(
        hf.GPT2LMHeadModel(config),
        training_arguments(folder, workload, updates, per_device_train_batch_size=batch_size),
        train_dataset=rows,
        callbacks=[update_clock(end_times)],
    )
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return updates * batch_size * context / (end_times[-1] - end_times[WARM_UP - 1])
