"""A tiny random model with a tokenizer and a chat template, for tests that need text."""

from tests.support.chat_tokenizers import CHATML, save_tokenizer, trained
from tests.support.oracle import TINY_LLAMA, random_model


def save_chat_model(folder, kind="byte_level", template=CHATML):
    """Returns the Transformers model and the tokenizer. The embedding has a few rows that the tokenizer lacks."""
    tokenizer = trained(kind)
    sizes = {"vocab_size": tokenizer.get_vocab_size() + 3, "eos_token_id": tokenizer.token_to_id("</s>")}
    model = random_model("llama", **TINY_LLAMA | sizes)
    model.save_pretrained(folder)
    save_tokenizer(folder, tokenizer, chat_template=template)
    return model, tokenizer
