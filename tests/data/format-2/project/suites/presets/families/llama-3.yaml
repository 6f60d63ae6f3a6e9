notes: A layer for Llama 3.1 to 3.3. vLLM's own parser accepts its flags; it has not been run on a GPU.
family: llama-3
server:
  enable-auto-tool-choice: true
  tool-call-parser: llama3_json
client:
  extra_body:
    chat_template_kwargs: {date_string: 26 Jul 2024}  # the template of 3.2 would put today's date in each prompt
