extends: [models/smollm2-135m, hardware/cpu]
notes: A real vLLM for any Linux machine, with no GPU. It shows the gate at work; it is no benchmark.
workloads: [demo]
server:
  enable-prompt-tokens-details: true
  speculative-config: {method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 4, prompt_lookup_min: 2}
timeouts: {boot: 900, stall: 120}
workload:
  rounds: 2
  record_rounds: 4
  prompt_tokens: 64
  output_tokens: 12
  concurrency: [1, 2]
  full_streams: 4
  deep_tokens: 256
  realistic_tokens: 12
  prompts_per_class: 1
quality: {output_tokens: 16, repeats: 2, consistency: [batched], audit: {tokens: 32, depth: 512}}
expect: {decode_tps: ">= 1", acceptance_rate @ test_acceptance: ">= 0.1"}
