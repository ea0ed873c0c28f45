"""BERT's tokenizer from vocab.txt, which is all that most ERNIE checkpoints have."""

from collections.abc import Mapping

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError
from paddle_infer.processing.vocabularies.settings import TokenizerSettings

WORDPIECE_FILE = "vocab.txt"
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_MPNET_TOKENS = {
    "unk_token": "[UNK]",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "cls_token": "<s>",
    "mask_token": "<mask>",
}
# Others, such as BertJapaneseTokenizer, have the same file but cut words in ways of their own.
_CLASSES = dict.fromkeys(("None", "BertTokenizer", "ErnieTokenizer"), _BERT_TOKENS) | {"MPNetTokenizer": _MPNET_TOKENS}


def from_wordpiece(files: Mapping[str, bytes], settings: TokenizerSettings) -> Tokenizer:
    options = Settings(settings.values, "tokenizer_config.json: ")
    if settings.tokenizer_class not in _CLASSES:
        options.refuse(
            "tokenizer_class", f"BERT's, ERNIE's or MPNet's, unless tokenizer.json is beside {WORDPIECE_FILE}"
        )
    options.forbid("never_split")
    if not options.flag("do_basic_tokenize", True):
        options.refuse("do_basic_tokenize", "absent or true")
    settings.set_defaults(**_CLASSES[settings.tokenizer_class])
    # Not `splitlines`: some pieces are characters that it takes for the end of a line.
    lines = files[WORDPIECE_FILE].decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")
    vocab, named = {piece: index for index, piece in enumerate(lines)}, settings.special_tokens()
    if absent := [named[role] for role in ("unk_token", "sep_token", "cls_token") if named[role] not in vocab]:
        raise ValueError(f"{WORDPIECE_FILE} lacks {absent[0]}")

    model, lower_case = (
        Tokenizer(models.WordPiece(vocab, unk_token=named["unk_token"])),
        options.flag("do_lower_case", True),
    )
    model.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.flag("tokenize_chinese_chars", True),
        strip_accents=options.flag("strip_accents", lower_case),
        lowercase=lower_case,
    )
    model.pre_tokenizer, model.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    ends = [(named[role], vocab[named[role]]) for role in ("sep_token", "cls_token")]
    is_mpnet = settings.tokenizer_class == "MPNetTokenizer"  # It has two separators between the texts of a pair.
    model.post_processor = processors.RobertaProcessing(*ends) if is_mpnet else processors.BertProcessing(*ends)
    return model


def check_frames_texts(files: Mapping[str, bytes]) -> None:
    """An encoder's other vocabulary files are read as a decoder's, with neither its ids nor its special tokens."""
    if "tokenizer.json" not in files and WORDPIECE_FILE not in files:
        raise CheckpointError(
            f"An encoder's tokenizer is read from tokenizer.json or {WORDPIECE_FILE}, but the model has only "
            f"{', '.join(files)}. Load the tokenizer with Transformers, and save it into the model's folder."
        )
