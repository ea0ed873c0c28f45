"""Fields that clients send and this server does not implement. Each passes only if it cannot change the answer."""

import difflib
from collections.abc import Collection

from paddle_infer.serving.errors import ApiError, unsupported

EMPTY: tuple[object, ...] = ([], {}, "")  # PHP and Lua write an empty list and an empty object alike.

# Each with the values that ask for nothing. Those that a chat implements are here for the sake of completions.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # OpenAI's.
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": EMPTY,
    "modalities": (["text"], *EMPTY),
    "moderation": (),
    "reasoning_effort": ("none",),
    "store": (False,),
    "suffix": EMPTY,
    "tool_choice": ("none", "auto"),
    "tools": EMPTY,
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),  # An empty object turns searching on.
    # vLLM's.
    "add_generation_prompt": (True,),
    "add_special_tokens": (),  # Its neutral value depends on the endpoint.
    "bad_words": EMPTY,
    "chat_template_kwargs": EMPTY,
    "continue_final_message": (False,),
    "early_stopping": (False,),
    "include_stop_str_in_output": (False,),
    "mm_processor_kwargs": EMPTY,
    "priority": (0,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # llama.cpp's.
    "mirostat": (0,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
}
_REMEDIES = {
    "function_call": "Use tool_choice, in a chat.",
    "functions": "Use tools, in a chat.",
    "reasoning_effort": "Give the template's own option in chat_template_kwargs.",
    "truncate_prompt_tokens": "Leave it out. To embed or to rerank, set truncate to true.",
} | dict.fromkeys(
    ("chat_template_kwargs", "mm_processor_kwargs", "tool_choice", "tools"), "Only /v1/chat/completions takes it."
)
# Other libraries' names for fields that exist here.
_OUR_NAMES = {
    "max_completion_tokens": "max_tokens",
    "max_gen_len": "max_tokens",
    "max_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "num_return_sequences": "n",
    "stop_sequences": "stop",
    "stop_strings": "stop",
}
# For a field that is out of place, and one that tells which endpoint got it.
_MISPLACED = {
    ("messages", "prompt"): "Send messages to /v1/chat/completions, or give this endpoint a prompt.",
    ("prompt", "messages"): "Send a prompt to /v1/completions, or give this endpoint messages.",
    ("system", "messages"): 'Make it the first of the messages, as {"role": "system", "content": ...}.',
    ("do_sample", "temperature"): "Set temperature: 0 is greedy, and anything above it samples.",
}
_LONGEST_NAME = 64  # A longer one is no misspelling, and comparing it would be slow.
_WITHOUT_EFFECT = frozenset(
    (
        "cache_prompt",
        "chat_id",
        "keep_alive",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "session_id",
        "user",
    )
)
# What clients note beside a message's content, or send back with an answer as they got it.
_NOTES_ON_A_MESSAGE = frozenset(
    ("annotations", "cache_control", "id", "index", "parsed", "provider_specific_fields", "type")
)


def check_extra_field(name: str, value: object, known: Collection[str]) -> None:
    """`known` has the endpoint's own fields."""
    if name in _NEUTRAL_VALUES:
        if value not in _NEUTRAL_VALUES[name]:
            raise unsupported(name, _REMEDIES.get(name, "Leave it out."))
    elif name not in _WITHOUT_EFFECT:
        raise ApiError(f"This endpoint has no field {name!r}. {_remedy(name, known)}", name, code="unknown_parameter")


def _remedy(name: str, known: Collection[str]) -> str:
    for (misplaced, own), remedy in _MISPLACED.items():
        if misplaced == name and own in known:
            return remedy
    if (ours := _OUR_NAMES.get(name)) and ours in known:
        return f"Use {ours}."
    nearest = difflib.get_close_matches(name.lower(), known, 1, 0.8) if len(name) <= _LONGEST_NAME else []
    return f"Did you mean {nearest[0]}?" if nearest else "Leave it out."


def check_extra_message_key(key: str, value: object, param: str) -> None:
    if key not in _NOTES_ON_A_MESSAGE and value not in (None, False, *EMPTY):
        raise unsupported(f"{param}.{key}")
