"""Every outside format: setups, prompts, traces and other tools' results."""
