extends: [models/qwen3-32b, hardware/nvidia, profiles/chat]
notes: An example for two NVIDIA GPUs of 48 GB or more. It has not been run on a GPU.
hardware: {memory_gb: 48}
server:
  tensor-parallel-size: 2
  speculative-config: {method: ngram, num_speculative_tokens: 4, prompt_lookup_max: 4, prompt_lookup_min: 2}
gate:
  outputs: warn  # text may not survive a restart here; the drift score still gates it
