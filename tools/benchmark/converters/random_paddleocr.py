"""Saves a PaddleOCR-VL of the published sizes, with seeded random weights in bfloat16. Argument: OUTPUT."""

import string
import sys

import torch
import transformers

VOCABULARY = 103_424
MIN_PIXELS, MAX_PIXELS = 112_896, 1_003_520  # what PaddleOCR's pipeline asks for
BOS, START, MARKER, END = "<|begin_of_sentence|>", "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"
CHAT_TEMPLATE = (
    BOS + "User: {% for part in messages[0]['content'] %}"
    "{{ '" + START + MARKER + END + "' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{{ '\\nAssistant: ' }}"
)


def make_processor() -> transformers.PaddleOCRVLProcessor:
    """A token for each character. The rest of the vocabulary only fills the head."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    specials = [BOS, START, MARKER, END]
    pieces += [f"▁{number}" for number in range(VOCABULARY - len(pieces) - len(specials))]
    vocabulary = {piece: token for token, piece in enumerate([*pieces, *specials])}
    tokenizer = transformers.LlamaTokenizer(
        vocab=vocabulary,
        merges=[],
        pad_token="<unk>",
        add_bos_token=False,
        add_prefix_space=False,
        extra_special_tokens={"image_token": MARKER},
    )
    tokenizer.add_tokens(specials, special_tokens=True)
    pixels = transformers.PaddleOCRVLImageProcessorPil(
        min_pixels=MIN_PIXELS, max_pixels=MAX_PIXELS, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    return transformers.PaddleOCRVLProcessor(pixels, tokenizer, chat_template=CHAT_TEMPLATE)


@torch.no_grad()
def fill_at_random(model: torch.nn.Module) -> None:
    """Matrices are windows on one draw, which is many times quicker than a draw for each."""
    torch.manual_seed(0)
    largest = max(each.numel() for each in model.parameters())
    pool = torch.empty(largest + 2**20).normal_(std=0.02).bfloat16()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.fill_(1)
        else:
            start = int(torch.randint(len(pool) - parameter.numel(), ()))
            parameter.copy_(pool[start : start + parameter.numel()].view_as(parameter))


def main(output: str) -> None:
    processor = make_processor()
    start, marker, end = processor.tokenizer.convert_tokens_to_ids([START, MARKER, END])
    rotary = {"rope_type": "default", "rope_theta": 500_000.0, "mrope_section": [16, 24, 24]}
    # The other sizes are the class's defaults.
    config = transformers.PaddleOCRVLConfig(
        text_config={"vocab_size": VOCABULARY, "tie_word_embeddings": False, "rope_parameters": rotary},
        image_token_id=marker,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=False,
    )
    with torch.device("meta"):
        model = transformers.PaddleOCRVLForConditionalGeneration(config).bfloat16()
    fill_at_random(model.to_empty(device="cpu"))
    model.save_pretrained(output)
    processor.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
