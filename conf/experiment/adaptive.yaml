# @package _global_
# Equal weights at first, one of them on noise. For fixed weights, add '~trainer.callbacks'.
defaults:
  - override /data/sources: [prose, code, noise]

data:
  epoch_size: 1600
  sources:
    prose: {weight: 1, fraction: null}
    code: {weight: 1, max_samples: null}
    noise: {weight: 1, max_samples: null}

trainer:
  max_epochs: 6
  callbacks:
    _target_: lightning_sampling.AdaptiveMixing
    every_n_steps: 20
    warmup_steps: 60
