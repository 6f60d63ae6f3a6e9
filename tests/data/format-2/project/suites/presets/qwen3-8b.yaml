extends: [models/qwen3-8b, hardware/nvidia, profiles/chat]
notes: An example for one NVIDIA GPU of 24 GB or more. It has not been run on a GPU.
hardware: {memory_gb: 24}
server: {max-model-len: 16K}
