"""Fields of OpenAI's API, and of other servers that offer it, which would change an answer here.

OpenAI's routes ignore a field that they do not know, so these have to be named to be refused.
"""

from typing import Any

_OFF: tuple[Any, ...] = (False, 0, "", [], {})

# Each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "num_return_sequences": (1,),
    "do_sample": (True,),
    "include_reasoning": (True,),
    "top_n_sigma": (0, -1),
    **dict.fromkeys(("thinking_budget", "max_thinking_tokens"), ()),
    **dict.fromkeys(("min_dynamic_patch", "max_dynamic_patch"), ()),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z", "num_beams"), (1,)),
    **dict.fromkeys(
        (
            # Sampling
            *("use_beam_search", "early_stopping", "top_a"),
            *("logits_processors", "no_repeat_ngram_size", "mirostat", "dry_multiplier"),
            *("xtc_probability", "dynatemp_range", "thinking_token_budget", "repetition_detection"),
            *("structural_tag", "guided_whitespace_pattern", "vllm_xargs"),
            # The prompt
            *("prompt_embeds", "documents", "chat_template", "input_ids"),
            *("session_params", "web_search_options", "audio_data", "suffix"),
            *("media_io_kwargs", "kv_transfer_params"),
            # The reply
            *("audio", "return_routed_experts"),
        ),
        _OFF,
    ),
}

# What does the same here.
ELSEWHERE = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "do_sample": "a temperature of 0",
    "sampling_seed": "seed",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "repeat_penalty": "repetition_penalty",
    "grammar": "ebnf",
    "sampling_params": "fields of the request itself",
    "extra_body": "fields of the request itself",
    "logits_processors": "custom_logit_processor",
}
