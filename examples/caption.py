"""Captions photos: python examples/caption.py PHOTO..."""

import sys

from paddle_infer import Engine

photos = sys.argv[1:] or sys.exit(__doc__)
with Engine.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", weights="int8", max_tiles=1) as engine:
    results = engine.generate([engine.caption_prompt(photo) for photo in photos], max_new_tokens=64)

for photo, result in zip(photos, results, strict=True):
    print(f"{photo}: {result.text.strip()}")
