model: tiny
hardware: {gpus: 0}
server:
  enable-auto-tool-choice: true
  speculative-config: {method: mtp, num_speculative_tokens: 3}
env: {SCRIPT_EXACT: "true", SCRIPT_JITTER: "0.005"}
timeouts: {idle_poll: 0.001, stop: 0.3}
workload: {prompt_tokens: 64, output_tokens: 24, concurrency: [2], cached_depths: [256], realistic_tokens: 24, prompts_per_class: 1, full_streams: 2, deep_tokens: 128}
quality: {output_tokens: 16, repeats: 2, needle_lengths: [1024], needle_depths: [0.5]}
expect: {decode_tps: ">= 100"}
log: {forbid: [Falling back]}
