"""Real tokens for the language models."""

import numpy as np

from models.cache import hub_file

# The opening of Alice's Adventures in Wonderland, by Lewis Carroll (public domain).
PASSAGE = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to "
    "do: once or twice she had peeped into the book her sister was reading, but it had no pictures or "
    'conversations in it, "and what is the use of a book," thought Alice "without pictures or '
    'conversations?" So she was considering in her own mind (as well as she could, for the hot day made her '
    "feel very sleepy and stupid), whether the pleasure of making a daisy-chain would be worth the trouble "
    "of getting up and picking the daisies, when suddenly a White Rabbit with pink eyes ran close by her."
)


def prompts(repository: str, batch: int, length: int = 32) -> dict[str, np.ndarray]:
    """Each row starts a word later than the last. Odd rows end in padding, so that the mask matters."""
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(str(hub_file(repository, "tokenizer.json")))
    tokenizer.padding = Padding(length=length)
    words = PASSAGE.split()
    encodings = []
    for row in range(batch):
        tokenizer.truncation = Truncation(max_length=length - length // 4 if row % 2 else length)
        text = " ".join(words[(row + index) % len(words)] for index in range(length))
        encodings.append(tokenizer.compile().encode(text))
    return {
        "input_ids": np.array([encoding.ids[:length] for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask[:length] for encoding in encodings], np.int64),
    }


def sentences(repository: str, batch: int, length: int = 128) -> dict[str, np.ndarray]:
    """The same, with the segment numbers that BERT takes."""
    return prompts(repository, batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}
