_target_: lightning_sampling.demo.pretrained.FineTuning
name: HuggingFaceTB/SmolLM2-135M-Instruct
lr: 2.0e-5
