"""Builds a tokenizer from a SentencePiece model like Llama's or Gemma's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from paddle_infer.errors import CheckpointError
from paddle_infer.processing.vocabularies.paddlenlp import SENTENCEPIECE_FILE
from paddle_infer.processing.vocabularies.settings import SPACE, TokenizerSettings, piece_decoder


def from_sentencepiece(files: Mapping[str, bytes], name: str, settings: TokenizerSettings) -> Tokenizer:
    model = _read_model(files[name], name)
    # ERNIE's class comes with its checkpoints, under several names. It adds no BOS.
    is_ernie = settings.tokenizer_class.startswith("Ernie")
    # Both it and PaddleNLP's give SentencePiece itself each stretch of text between added tokens.
    piecewise = is_ernie or name == SENTENCEPIECE_FILE
    pieces = [entry.piece for entry in model.pieces]
    ids = {piece: index for index, piece in enumerate(pieces)}
    merges = piece_merges(ids, [entry.score for entry in model.pieces])
    unknown = pieces[model.trainer_spec.unk_id]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaced = model.normalizer_spec.add_dummy_prefix and (
        piecewise or settings.values.get("add_prefix_space") is not False
    )
    tokenizer.decoder = piece_decoder(spaced)
    if piecewise:
        _split_as_sentencepiece(tokenizer, model, spaced)
    else:
        _split_as_transformers(tokenizer, model, spaced, settings)
    roles = {"bos_token": model.trainer_spec.bos_id, "eos_token": model.trainer_spec.eos_id}
    named = {role: pieces[index] for role, index in roles.items() if index >= 0}
    settings.set_defaults(**named, unk_token=unknown, add_bos_token="bos_token" in named and not is_ernie)
    return tokenizer


def piece_merges(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the best piece, so each split of a piece is a merge.

    Of equals it joins the leftmost, so a run of spaces grows from its start: the longer left part goes first.
    """
    ranked = sorted(
        (-scores[index], -cut, index, piece[:cut], piece[cut:])
        for piece, index in ids.items()
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    )
    return [merge[3:] for merge in ranked]


def _split_as_transformers(tokenizer: Tokenizer, model: Any, spaced: bool, settings: TokenizerSettings) -> None:
    tokenizer.pre_tokenizer = settings.metaspace(spaced)
    whole = [entry for entry in model.pieces if entry.type in (entry.CONTROL, entry.USER_DEFINED)]
    # Gemma has symbols for runs of spaces, which are matched once the spaces have been replaced.
    runs = set() if spaced else {entry.piece for entry in whole if SPACE in entry.piece}
    if runs:
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    # The side files have the last word on a symbol's flags: they make Gemma's `<end_of_turn>` special.
    described = {token.content: token for token in settings.added_tokens() if token.content not in runs}
    tokens = []
    for entry in whole:
        token = described.get(entry.piece) or AddedToken(entry.piece, normalized=entry.piece in runs)
        token.special |= entry.type == entry.CONTROL
        tokens.append(token)
    tokenizer.add_tokens(tokens)


def _split_as_sentencepiece(tokenizer: Tokenizer, model: Any, spaced: bool) -> None:
    steps = [normalizers.Replace(" ", SPACE)]
    if model.normalizer_spec.remove_extra_whitespaces:
        steps.insert(0, normalizers.Replace(Regex(rf"\A +|[ {SPACE}]+\z|(?<= ) +"), ""))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Prepend(SPACE)] if spaced else steps)
    # The model's own symbols stay whole, but unlike added tokens they start no new stretch.
    if symbols := [entry.piece for entry in model.pieces if entry.type == entry.USER_DEFINED]:
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
        tokenizer.model.ignore_merges = True


def parse_model(content: bytes) -> Any:
    model = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    if not model.HasField("normalizer_spec"):  # It is written last.
        raise ValueError("it ends early")
    SentencePieceProcessor(model_proto=content)  # Checks the pieces.
    return model


def _read_model(content: bytes, name: str) -> Any:
    model = parse_model(content)
    if model.trainer_spec.model_type != model.trainer_spec.BPE or model.normalizer_spec.precompiled_charsmap:
        raise CheckpointError(
            f"{name} is not a BPE model that leaves text as it is. Put its tokenizer.json into the folder."
        )
    return model
