notes: A layer for hybrid Qwen models, such as Qwen3.5, with their own MTP drafter. vLLM's own parser accepts its flags; it has not been run on a GPU.
family: qwen-hybrid
server:
  reasoning-parser: qwen3
  enable-auto-tool-choice: true
  tool-call-parser: qwen3_coder
  enable-prefix-caching: true
  speculative-config: {method: mtp, num_speculative_tokens: 2}
