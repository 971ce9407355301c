defaults:
  - _self_
  - sources: []

_target_: lightning_sampling.SamplingDataModule
# Nested targets are built at setup, once a node has had the chance to download them.
_recursive_: false

sources: {}
batch_size: 1
eval_batch_size: null
repeat_each: 1
seed: null
split_seed: 0
shuffle: true
epoch_size: null
temperature: null
schedule: null
skip: null
weigh_by: samples
batching: mixed
bucketing: null
distinct_by: null
class_batches: null
drop_last: false
eval_loaders: combined
stream_layout: null
on_mismatch: error
duplicates: null
classes: null
lm: null
collate_fn: null
eval_collate_fn: null
executor: null
cache_limit: null
num_workers: 0
pin_memory: false
persistent_workers: null
prefetch_factor: null
