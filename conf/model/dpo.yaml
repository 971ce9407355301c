defaults:
  - causal_lm
  - _self_

_target_: lightning_sampling.demo.pretrained.DirectPreference
lr: 1.0e-6
beta: 0.1
