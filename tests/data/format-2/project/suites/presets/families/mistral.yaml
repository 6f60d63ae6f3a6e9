notes: A layer for Mistral's models in their own format. vLLM's own parser accepts its flags; it has not been run on a GPU.
family: mistral
server:
  tokenizer-mode: mistral
  config-format: mistral
  load-format: mistral
  enable-auto-tool-choice: true
  tool-call-parser: mistral
