model: Qwen/Qwen3-8B
family: qwen3
server:
  revision: b968826d9c46dd6066d109eabc6255188de91218
  max-model-len: 32K
  reasoning-parser: qwen3
  enable-auto-tool-choice: true
  tool-call-parser: hermes
