"""An engine that is yet to be loaded."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from paddle_infer.checkpoint.source import pinned
from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.options import EngineOptions

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.models.source import ModelSource


@dataclass(frozen=True)
class EngineFactory:
    """Holds a model's name and the options. It is made without importing Paddle, and can be sent to a cluster."""

    model: str
    options: EngineOptions = field(default_factory=EngineOptions)

    def with_options(self, **changes: Any) -> "EngineFactory":
        return replace(self, options=replace(self.options, **changes))

    def pinned(self) -> "EngineFactory":
        """Names the same files to a process that has another working folder, or another cache of downloads."""
        model, revision, adapter = pinned(self.model, self.options.revision, self.options.adapter)
        return replace(self, model=model).with_options(revision=revision, adapter=adapter)

    def source(self) -> "ModelSource":
        """The model's files, downloaded if need be."""
        import_paddle_quietly()
        from paddle_infer.models.source import find_model

        return find_model(self.model, self.options)

    def load(self) -> "Engine":
        import_paddle_quietly()
        from paddle_infer.engine.engine import Engine

        return Engine.from_pretrained(self.model, **vars(self.options))
