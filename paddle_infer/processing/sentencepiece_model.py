"""Builds a tokenizer from a Llama-style SentencePiece model."""

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from paddle_infer.errors import CheckpointError
from paddle_infer.processing.tokenizer_settings import TokenizerSettings

_SPACE = "\u2581"


def from_sentencepiece(content: bytes, settings: TokenizerSettings) -> Tokenizer:
    model = SentencePieceProcessor(model_proto=content)
    pieces = [model.id_to_piece(index) for index in range(model.get_piece_size())]
    ids = {piece: index for index, piece in enumerate(pieces)}
    scores = [model.get_score(index) for index in range(len(pieces))]
    # A BPE model scores its pieces by rank; a unigram model by log-probability.
    if not all(score.is_integer() for score in scores):
        raise CheckpointError("tokenizer.model is not a BPE model. Put its tokenizer.json into the folder.")
    # SentencePiece joins whichever two neighbours make the best piece, so each split of a piece is a merge.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown = pieces[model.unk_id()]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaced = settings.values.get("add_prefix_space") is not False
    scheme = ("always" if settings.values.get("legacy") else "first") if spaced else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if spaced else steps)
    tokenizer.add_tokens([AddedToken(p, special=True) for index, p in enumerate(pieces) if model.is_control(index)])
    settings.set_defaults(bos_token="<s>", eos_token="</s>", unk_token=unknown, add_bos_token=True)
    return tokenizer
