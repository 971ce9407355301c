defaults:
  - data: pictures
  - _self_

seed: 0
ckpt_path: null
lr: 0.01

trainer:
  _target_: lightning.pytorch.Trainer
  default_root_dir: ${hydra:runtime.output_dir}
  logger:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: ${..default_root_dir}
  max_epochs: 8
  log_every_n_steps: 5
  enable_model_summary: false
