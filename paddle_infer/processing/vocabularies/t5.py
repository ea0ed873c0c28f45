"""T5's Unigram tokenizer, from its SentencePiece model."""

from collections.abc import Mapping

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError
from paddle_infer.processing.vocabularies.sentencepiece import parse_model
from paddle_infer.processing.vocabularies.settings import SPACE, TokenizerSettings, t5_pre_tokenizer

T5_FILE = "spiece.model"
_MOST_SENTINELS = 2**16


def is_t5_vocabulary(files: Mapping[str, bytes]) -> bool:
    """Other tokenizers have a file of that name too, and split text otherwise. The first T5s name no class."""
    return T5_FILE in files and TokenizerSettings(files).tokenizer_class in ("T5Tokenizer", "None")


def from_unigram(content: bytes, settings: TokenizerSettings) -> Tokenizer:
    model = parse_model(content)
    trainer = model.trainer_spec
    if trainer.model_type != trainer.UNIGRAM or trainer.eos_id < 0:
        raise CheckpointError(f"{T5_FILE} is not a Unigram model like T5's. Put its tokenizer.json into the folder.")
    count = settings.values.get("extra_ids", 100)
    if type(count) is not int or not 0 <= count <= _MOST_SENTINELS:
        Settings(settings.values, "tokenizer_config.json: ").refuse("extra_ids", f"from 0 to {_MOST_SENTINELS}")
    sentinels = [f"<extra_id_{index}>" for index in reversed(range(count))]  # The first has the highest id.
    pieces = [(entry.piece, entry.score) for entry in model.pieces] + [(each, 0.0) for each in sentinels]
    tokenizer = Tokenizer(models.Unigram(pieces, trainer.unk_id, trainer.byte_fallback))
    if charsmap := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(charsmap)
    tokenizer.pre_tokenizer = t5_pre_tokenizer()
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(SPACE)])
    controls = [entry.piece for entry in model.pieces if entry.type in (entry.CONTROL, entry.UNKNOWN)]
    tokenizer.add_special_tokens([*controls, *sentinels])
    symbols = (entry.piece for entry in model.pieces if entry.type == entry.USER_DEFINED)
    tokenizer.add_tokens([AddedToken(symbol, normalized=False) for symbol in symbols])
    settings.set_defaults(eos_token=pieces[trainer.eos_id][0], unk_token=pieces[trainer.unk_id][0], add_eos_token=True)
    return tokenizer
