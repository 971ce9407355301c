defaults:
  - data: demo
  - model: tiny
  - trainer: default
  - _self_
  - experiment: null

# For the model's weights, and for the data unless data.seed is set.
seed: 0
# A checkpoint to go on from.
ckpt_path: null
