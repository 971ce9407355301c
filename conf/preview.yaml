defaults:
  - config
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# Null takes these from ckpt_path if that is set, else epoch 0 and the trainer's devices.
epoch: null
world_size: null
# Show this step's rows, counted from 0 in its epoch. With ckpt_path, the next step is the default.
step: null
# Show all the rows of this optimizer step, as the run in ckpt_path had them or would have.
global_step: null
# Show this source's first samples whole, with the trained tokens marked.
show: null
# table, json or html
format: table
# A picture to save, such as mix.png
plot: null

# A preview leaves no folder behind.
hydra:
  output_subdir: null
  run:
    dir: .
