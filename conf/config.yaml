defaults:
  - data: demo
  - model: tiny
  - trainer: default
  - _self_
  - experiment: null

# Of the model's weights. The order of the data has its own, unless data.seed is global.
seed: 0
# A checkpoint to go on from.
ckpt_path: null
