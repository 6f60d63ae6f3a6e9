notes: A layer for gpt-oss. vLLM's own parser accepts its flags; it has not been run on a GPU.
family: gpt-oss
server:
  reasoning-parser: openai_gptoss
  enable-auto-tool-choice: true
  tool-call-parser: openai
client:
  extra_body: {reasoning_effort: low}  # it cannot stop thinking, and this keeps the checks short
