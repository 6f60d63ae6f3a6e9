launch:
  image: vllm/vllm-openai:v0.32.0
server:
  gpu-memory-utilization: 0.9
  enable-prompt-tokens-details: true
