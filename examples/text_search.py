"""Search sentences by their 1-bit embeddings, rescore the candidates, and measure recall against float32 search.

The sentences come from the Python language reference, which ships with Python. The bit scores are checked against
faiss and SciPy. Needs the extras `models`, `bench` and `example`.
"""

import argparse
import re
from pydoc_data.topics import topics

import faiss
import numpy as np
import torch
from scipy.spatial.distance import cdist
from transformers import AutoModel, AutoTokenizer

import anygemm as ag

QUESTION = "How do I get rid of a variable?"
K, CANDIDATES, BATCH = 10, 100, 64


def reference_sentences() -> list[str]:
    """Every distinct sentence of prose, in a fixed random order."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,;()\"-]{30,200}\.(?= )", text)))
    np.random.default_rng(0).shuffle(sentences)
    return sentences


@torch.no_grad()
def embed(name: str, sentences: list[str], device: str) -> np.ndarray:
    """The mean over each sentence's tokens, at unit length."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).to(device)
    vectors = np.empty((len(sentences), model.config.hidden_size), np.float32)
    by_length = np.argsort([len(sentence) for sentence in sentences])  # So that a batch has little padding.
    for rows in np.split(by_length, range(BATCH, len(sentences), BATCH)):
        batch = tokenizer([sentences[row] for row in rows], padding=True, return_tensors="pt").to(device)
        total = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        vectors[rows] = torch.nn.functional.normalize(total).cpu().numpy()
    return vectors


def check_against_peers(queries: ag.Tensor, rows: ag.Tensor, device: str) -> None:
    """Raise unless faiss and SciPy give the same scores."""
    peer = faiss.IndexBinaryFlat(rows.shape[1])
    peer.add(rows.data)
    np.testing.assert_array_equal(ag.topk(queries, rows, K, device=device)[0], peer.search(queries.data, K)[0])
    jaccard = 1 - cdist(ag.dequantize(queries, "bool"), ag.dequantize(rows, "bool"), "jaccard")
    scores, _ = ag.topk(queries, rows, K, metric="tanimoto", device=device)
    np.testing.assert_array_equal(scores, np.sort(jaccard)[:, ::-1][:, :K].astype(np.float32))
    print("Hamming distances equal faiss's, and Tanimoto scores equal SciPy's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    sentences = [QUESTION, *reference_sentences()]
    held_out = len(sentences) // 10
    queries, vectors = np.split(embed(options.model, sentences, options.device), [held_out])
    query_bits, bits = ag.cast(queries, "bin"), ag.cast(vectors, "bin")
    print(f"{options.model} on {options.device}: {len(queries)} queries in {len(vectors)} other sentences")
    check_against_peers(query_bits, bits, options.device)

    index = ag.Index(bits, device=options.device)
    _, truth = ag.topk(queries, vectors, K, metric="dot", device=options.device)
    searches = {"1 bit alone": index.search(query_bits, K)}
    for name, precise in (("int8", ag.quantize(vectors, "int8", block=(1, -1))), ("float32", vectors)):
        found = index.search(query_bits, K, rescore=(queries, precise), candidates=CANDIDATES)
        searches[f"{CANDIDATES} candidates rescored in {name}"] = found
    for name, (_, rows) in searches.items():
        print(f"recall@{K} {(rows[:, :, None] == truth[:, None]).any(2).mean():.1%}  {name}")

    print(f"\n{QUESTION}")
    for score, row in zip(*(each[0, :3] for each in found), strict=True):
        print(f"  {score:.2f}  {sentences[held_out + row]}")


if __name__ == "__main__":
    main()
