"""The former name."""

from paddle_infer.cli.flags import TEXT_ENGINE_FLAGS

EngineFlags = TEXT_ENGINE_FLAGS.build
