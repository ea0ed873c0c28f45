"""Fields that clients send and this server does not implement. Each passes only if it cannot change the answer."""

from paddle_infer.serving.errors import ApiError, unsupported

_EMPTY: tuple[object, ...] = ([], {}, "")  # PHP and Lua write an empty list and an empty object alike.

# Each with the values that ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # OpenAI's.
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": _EMPTY,
    "logit_bias": _EMPTY,
    "modalities": (["text"], *_EMPTY),
    "moderation": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"}, *_EMPTY),
    "store": (False,),
    "suffix": _EMPTY,
    "tool_choice": ("none", "auto"),
    "tools": _EMPTY,
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),  # An empty object turns searching on.
    # vLLM's.
    "add_generation_prompt": (True,),
    "add_special_tokens": (),  # Its neutral value depends on the endpoint.
    "bad_words": _EMPTY,
    "chat_template_kwargs": _EMPTY,
    "continue_final_message": (False,),
    "early_stopping": (False,),
    "include_stop_str_in_output": (False,),
    "priority": (0,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "use_beam_search": (False,),
    # llama.cpp's.
    "mirostat": (0,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
}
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


def check_extra_field(name: str, value: object) -> None:
    if name in _NEUTRAL_VALUES:
        if value not in _NEUTRAL_VALUES[name]:
            raise unsupported(name)
    elif name not in _WITHOUT_EFFECT:
        raise ApiError(f"This endpoint has no field {name!r}. Leave it out.", name, code="unknown_parameter")


def check_extra_message_key(key: str, value: object, param: str) -> None:
    if key not in _NOTES_ON_A_MESSAGE and value not in (None, False, *_EMPTY):
        raise unsupported(f"{param}.{key}")
