model: HuggingFaceTB/SmolLM2-135M-Instruct
family: smollm2
server:
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  tokenizer-revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  max-model-len: 2048
quality:  # only what a model of this size gets right
  canaries: [copy]
  needle_lengths: [256]
  needle_depths: [0.5]
