model: Qwen/Qwen3-32B
family: qwen3
server:
  revision: 9216db5781bf21249d130ec9da846c4624c16137
  max-model-len: 32K
  reasoning-parser: qwen3
  enable-auto-tool-choice: true
  tool-call-parser: hermes
