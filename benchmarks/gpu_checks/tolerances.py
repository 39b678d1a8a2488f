"""How far a device's results may be from the CPU's in fp32, and why.

A difference is the largest error divided by the largest expected value. The limits are keyed by
the kind of rounding:

- `fp32`, `fp16` and `bf16` round each operation by 6e-8, 5e-4 and 4e-3.
- `tf32` is fp32 in a model with convolutions, whose inputs cuDNN rounds by 5e-4 by default.
- `jumps` is any rounding coarser than fp32's in a model whose output is not continuous. DRMM
  counts similarities into bins and PACRR keeps the largest few, and rounding changes which.
"""

# The losses of a few updates. A loss is a mean over many tokens, so its own rounding is small, but
# each update magnifies the last one's. A wrong dropout mask or batch moves it by 1e-2 or more.
# In bf16, Muon also takes slightly different steps, since its iteration keeps a margin there.
LOSS = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 1e-2, "bf16": 4e-2, "jumps": 2e-1}

# The gradient's norm jumps when rounding carries a ReLU's input across zero or changes a maximum.
# A gradient that is scaled wrongly, or summed over too few ranks, is off by 40% or more.
GRADIENT_NORM = {"fp32": 1e-2, "tf32": 1e-1, "fp16": 1e-1, "bf16": 2e-1, "jumps": 3e-1}

# The scores and vectors of fixed weights. This allows some tens of roundings in half precision,
# and in fp32 also for exp, tanh and sums, which each device computes in its own way.
OUTPUT = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1, "jumps": 2e-1}

# One call of attention, on the same rounded inputs. It rounds its weights and its result once each.
# In fp32 this would fail if the products were made in TF32.
ATTENTION = {"fp32": 3e-5, "fp16": 5e-3, "bf16": 4e-2}

# The share of generated lines that differ. Rounding decides between tokens that nearly tie, and
# the rest of the line then follows. A fault in the search or the KV cache changes most lines.
CHANGED_LINES = {"fp32": 0.05, "fp16": 0.2, "bf16": 0.3}

# The losses of a task that learns from its own samples. Rounding can change a sample, and with it
# the reward of one example in a batch of a few dozen.
SAMPLED_LOSS = 5e-2

# A metric of generated text or of a ranking, which moves in steps when one output changes. Long
# runs on two devices end with models that are equally good, not equal, so this holds for them too.
METRIC = 5e-2

# Counts of tokens and examples, and learning rates, are computed on the host.
EXACT = 0.0
