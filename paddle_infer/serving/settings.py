"""A server's name, key and limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paddle_infer.errors import RequestError
from paddle_infer.serving.origins import checked_origins
from paddle_infer.validation import check_integer, check_number


@dataclass(frozen=True)
class ServerSettings:
    """See docs/reference/server.md."""

    model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 32 << 20
    max_images: int = 8
    max_image_pixels: int = 50_000_000
    max_n: int = 16
    max_prompts: int = 64
    max_queue: int = 256
    client_timeout: float = 60.0
    shutdown_timeout: float = 300.0
    max_texts: int = 2048
    allow_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.model_name, str) or not self.model_name or not self.model_name.isprintable():
            raise RequestError(f"The served model's name must be printable text, not {self.model_name!r}.")
        key = self.api_key
        if key is not None and not (isinstance(key, str) and key and all("!" <= letter <= "~" for letter in key)):
            raise RequestError("The API key must be ASCII with no spaces, and not empty. To need none, set none.")
        check_integer("max_images", self.max_images, 0)
        for name in ("max_body_bytes", "max_image_pixels", "max_n", "max_prompts", "max_queue", "max_texts"):
            check_integer(name, getattr(self, name), 1)
        for name in ("client_timeout", "shutdown_timeout"):
            check_number(name, getattr(self, name), "a number of seconds above 0", lambda seconds: seconds > 0)
        object.__setattr__(self, "allow_origins", checked_origins(self.allow_origins))
