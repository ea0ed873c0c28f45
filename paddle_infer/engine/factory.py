"""An engine that is yet to be loaded."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.options import EngineOptions

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine


@dataclass(frozen=True)
class EngineFactory:
    """Holds a model's name and the options. It is made without importing Paddle, and can be sent to a cluster."""

    model: str
    options: EngineOptions = field(default_factory=EngineOptions)

    def with_options(self, **changes: Any) -> "EngineFactory":
        return replace(self, options=replace(self.options, **changes))

    def with_absolute_path(self) -> "EngineFactory":
        """For a process that has another working folder."""
        return replace(self, model=os.path.abspath(self.model)) if os.path.exists(self.model) else self

    def folder(self) -> Path:
        """The model's files, downloaded if need be."""
        import_paddle_quietly()
        from paddle_infer.models.source import find_model

        return find_model(self.model)

    def load(self) -> "Engine":
        import_paddle_quietly()
        from paddle_infer.engine.engine import Engine

        return Engine.from_pretrained(self.model, **vars(self.options))
