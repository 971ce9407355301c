defaults:
  - default
  - _self_

# FSDP2, which also runs on a CPU. The model shards itself in configure_model.
strategy:
  _target_: lightning.pytorch.strategies.ModelParallelStrategy
  data_parallel_size: ${lightning_sampling.product:${..devices},${..num_nodes}}
  tensor_parallel_size: 1
devices: 2
