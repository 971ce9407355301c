# @package _global_
# Prose first, then more code and sums from the third epoch.
defaults:
  - override /data/sources: [prose, code, digits]

data:
  epoch_size: 1200
  sources:
    prose: {weight: 8, fraction: null}
    code: {weight: 2, max_samples: null}
    digits: {weight: 0, max_samples: null}
  schedule:
    - from_epoch: 2
      weights: {prose: 3, code: 5, digits: 2}

trainer:
  max_epochs: 4
