# @package _global_
# Add your files with +data.sources.mine.path=pairs.jsonl
defaults:
  - override /data/sources: []
  - override /model: dpo

data:
  batch_size: 1
  lm:
    tokenizer: ${model.name}
    # A row holds both answers of a pair, each with the prompt.
    max_length: 2048
    # A longer pair is left out and counted, since a cut could remove what sets its answers apart.
    overflow: drop

trainer:
  max_epochs: 1
  log_every_n_steps: 1
