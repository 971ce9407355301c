defaults:
  - config
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# It writes to the cache, and leaves no other folder behind.
hydra:
  output_subdir: null
  run:
    dir: .
