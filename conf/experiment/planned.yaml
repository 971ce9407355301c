# @package _global_
# A pre-training run in small: 400,000 tokens, a batch size that ramps up, and new data for the last
# fifth of the steps. docs/recipes.md then goes on from it with a longer context.
defaults:
  - override /data/sources: [prose, code, digits]

data:
  batch_size: 8
  epoch_size: 400k tokens
  sources:
    prose: {weight: 5, fraction: null}
    code: {weight: 5, max_samples: null}
    digits: {weight: 0, max_samples: null}
  schedule:
    - from_sample: 40k tokens
      batch_size: 16
    - from_sample: 120k tokens
      batch_size: 32
    - from_step: 80%
      weights: {prose: 2, code: 4, digits: 4}

model:
  # The model has room for the longer context from the start.
  max_length: 256

trainer:
  max_epochs: 1
  callbacks:
    _target_: lightning.pytorch.callbacks.ModelCheckpoint
    dirpath: outputs/planned
    filename: last
    enable_version_counter: false
