defaults:
  - config
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# Null takes these from ckpt_path if that is set, else epoch 0 and the trainer's devices.
epoch: null
world_size: null
# Show this step's rows, counted from 0 in its epoch. With ckpt_path and no epoch, it is the next.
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
  help:
    template: |
      Show what a config would train on. For your own project, add --config-name NAME, and
      --config-dir if it is not in conf, configs or this folder. Any override of it may follow.

        epoch=2 world_size=8      another epoch, or another number of ranks
        step=7 | global_step=300  the rows of one batch, or of one optimizer step
        ckpt_path=last.ckpt       the run in a checkpoint
        show=SOURCE               a language-model source's first samples
        format=json | html        another form
        plot=mix.png              a picture

      The demo's config groups are:

      $APP_CONFIG_GROUPS
  output_subdir: null
  run:
    dir: .
