"""Ranks sentences by how close their meaning is to the first one's.

    python examples/embed_sentences.py "A cat naps." "Shares fell." "The kitten is asleep."

It needs `pip install tokenizers`, and downloads all-MiniLM-L6-v2 unless given another BERT-like model.
"""

import argparse
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

import onnx_exec

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


def embed(session: onnx_exec.InferenceSession, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    """A vector of length 1 for each sentence: the direction of the mean of its tokens' states."""
    tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MAX_TOKENS)
    encoder = tokenizer.compile()
    tokens = [encoder.encode(sentence).ids for sentence in sentences]
    ids = np.zeros((len(tokens), max(map(len, tokens))), np.int64)
    mask = np.zeros_like(ids)
    for row, sentence in enumerate(tokens):
        ids[row, : len(sentence)], mask[row, : len(sentence)] = sentence, 1
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    wanted = {value.name for value in session.get_inputs()}
    states = session.run(None, {name: x for name, x in feeds.items() if name in wanted})[0]
    sums = (states * mask[:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--model", default=f"hf://{REPOSITORY}/onnx/model.onnx")
    parser.add_argument("--tokenizer", help="that model's tokenizer.json")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=["fp16", "bf16"])
    arguments = parser.parse_args()
    if arguments.model != parser.get_default("model") and not arguments.tokenizer:
        parser.error("another --model needs its own --tokenizer")

    session = onnx_exec.InferenceSession(arguments.model, arguments.device, arguments.precision)
    tokenizer = Tokenizer.from_file(arguments.tokenizer or hf_hub_download(REPOSITORY, "tokenizer.json"))
    query, *others = embed(session, tokenizer, [arguments.query, *arguments.sentences])
    for similarity, sentence in sorted(zip(np.array(others) @ query, arguments.sentences), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    try:
        main()
    except (onnx_exec.Error, OSError) as error:
        sys.exit(f"error: {error}")
