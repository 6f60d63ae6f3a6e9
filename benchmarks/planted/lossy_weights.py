"""Writes a copy of a model with rounded or damaged weights. It runs in vLLM's environment.

usage: lossy_weights.py MODEL REVISION 8-bit|5-bit|damaged FOLDER
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from planted_faults import rounded
from safetensors.torch import load_file, save_file

model, revision, kind, folder = sys.argv[1:]
source = snapshot_download(model, revision=revision, allow_patterns=["*.json", "*.txt", "model.safetensors"])
shutil.copytree(source, folder)
weights = load_file(path := Path(folder) / "model.safetensors")
for name, values in weights.items():
    if kind != "damaged" and "_proj" in name:
        weights[name] = rounded(values.float(), int(kind[0]))
    elif kind == "damaged" and name == "model.layers.15.mlp.down_proj.weight":
        weights[name] = values.roll(1, 0)
path.unlink()
save_file(weights, path, {"format": "pt"})
