"""Runs in vLLM's environment: prints its version, and what its validators say against the bodies on stdin."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

import vllm.version

HOMES = {
    "ChatCompletionRequest": "openai.chat_completion.protocol",
    "CompletionRequest": "openai.completion.protocol",
    "EmbeddingCompletionRequest": "pooling.embed.protocol",
    "RerankRequest": "pooling.scoring.protocol",
}
ROUTES = dict(zip(("chat/completions", "completions", "embeddings", "rerank"), HOMES, strict=True))
is_old = vllm.version.__version__.startswith("0.11.")
mistral = import_module("vllm.transformers_utils.tokenizers.mistral" if is_old else "vllm.tokenizers.mistral")

# Every default that a model's files or the server's flags can give, with a value that we never send.
source = Path(import_module("vllm.config.model").__file__).read_text()
names = re.findall(r'"(\w+)"', re.search(r"available_params = \[(.*?)\]", source, re.DOTALL)[1])
DEFAULTS = {name: 37 if name == "top_k" else 0.37 for name in names if name != "max_new_tokens"}
assert {"temperature", "repetition_penalty"} <= DEFAULTS.keys()

complaints = set()
for route, body, is_mistral in json.load(sys.stdin):
    name = ROUTES[route]
    kind = getattr(import_module(f"vllm.entrypoints.{'openai.protocol' if is_old else HOMES[name]}"), name)
    try:
        request = kind.model_validate(body)
        if route.endswith("completions"):
            used = request.to_sampling_params(body.get("max_tokens", 16), *[None] * is_old, DEFAULTS)
            taken = [name for name, value in DEFAULTS.items() if getattr(used, name) == value]
            complaints |= {f"{route} takes the server's {name}" for name in taken}
        if is_mistral and route == "chat/completions":
            mistral.validate_request_params(request)
    except Exception as error:
        complaints.add(f"{route}: {error}")
    complaints |= {f"{route} ignores {field}" for field in body.keys() - kind.model_fields.keys()}
print(json.dumps([vllm.version.__version__, sorted(complaints)]))
