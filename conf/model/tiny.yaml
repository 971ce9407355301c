_target_: lightning_sampling.demo.tiny.TinyLanguageModel
vocab_size: 257
max_length: ${data.lm.max_length}
width: 96
layers: 2
heads: 4
lr: 0.005
