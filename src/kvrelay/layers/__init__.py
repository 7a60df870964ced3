"""The parts of a decoder: attention, MLP, experts, norms, rotary tables and LoRA."""
