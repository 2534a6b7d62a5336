"""Build an index of sentences, save it, reopen it and filter it; then measure the recall of a search in 1 bit.

The sentences come from the Python language reference, which ships with Python. Results are checked against float64,
faiss and SciPy. Needs the extras `models`, `bench` and `example`.
"""

import argparse
import re
import tempfile
import timeit
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import faiss
import numpy as np
import torch
from scipy.spatial.distance import cdist
from transformers import AutoModel, AutoTokenizer

import anygemm as ag

QUESTION, WORD = "How do I get rid of a variable?", "attribute"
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


def keep_an_index(queries: np.ndarray, vectors: np.ndarray, sentences: dict[int, str], device: str) -> ag.Index:
    """The exact float search, under the sentences' own ids."""
    ids, half = np.array(list(sentences)), len(sentences) // 2
    index = ag.Index(vectors[:half], metric="cosine", ids=ids[:half], device=device)
    index.add(vectors[half:], ids[half:])
    with tempfile.TemporaryDirectory() as folder:
        index.save(path := Path(folder, "sentences.safetensors"))
        index = ag.Index.load(path, device=device)
        print(f"Saved and reopened {index!r}, {path.stat().st_size / 1e6:.1f} MB")
    exact = np.sort(1 - cdist(queries, vectors, "cosine"))[:, ::-1][:, :K]
    np.testing.assert_allclose(index.search(queries, K)[0], exact, atol=2e-6)
    print("Its scores equal those of a float64 brute force")

    with_word = [number for number, sentence in sentences.items() if WORD in sentence]
    for title, among in ((QUESTION, None), (f"Among the {len(with_word)} sentences with {WORD!r}:", with_word)):
        print(f"\n{title}")
        for score, number in zip(*index.search(queries[0], 3, among=among), strict=True):
            print(f"  {score:.2f}  {sentences[number]}")
    return index


def time_beside_faiss(index: ag.Index, queries: np.ndarray, vectors: np.ndarray) -> None:
    """The vectors have unit length, so faiss's inner product is their cosine."""
    faiss.omp_set_num_threads(ag.get_num_threads())
    peer = faiss.IndexFlatIP(vectors.shape[1])
    peer.add(vectors)
    print()
    for some in (queries[:1], queries):
        ours, theirs = (
            min(timeit.repeat(partial(each.search, some, K), number=1, repeat=20)) for each in (index, peer)
        )
        print(f"{len(some):4} at once: {ours * 1e3:.3f} ms on {index.device}, faiss on the CPU {theirs * 1e3:.3f} ms")


def measure_bits(queries: np.ndarray, vectors: np.ndarray, device: str) -> None:
    """One bit for each value takes a thirty-second of the memory, and is no longer exact."""
    query_bits, bits = ag.cast(queries, "bin"), ag.cast(vectors, "bin")
    print()
    check_against_peers(query_bits, bits, device)
    index = ag.Index(bits, device=device)
    _, truth = ag.topk(queries, vectors, K, metric="dot", device=device)
    searches = {"1 bit alone": index.search(query_bits, K)}
    for name, precise in (("int8", ag.quantize(vectors, "int8", block=(1, -1))), ("float32", vectors)):
        found = index.search(query_bits, K, rescore=(queries, precise), candidates=CANDIDATES)
        searches[f"{CANDIDATES} candidates rescored in {name}"] = found
    for name, (_, rows) in searches.items():
        print(f"recall@{K} {(rows[:, :, None] == truth[:, None]).any(2).mean():.1%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    sentences = [QUESTION, *reference_sentences()]
    held_out = len(sentences) // 10
    queries, vectors = np.split(embed(options.model, sentences, options.device), [held_out])
    print(f"{options.model} on {options.device}: {len(queries)} queries in {len(vectors)} other sentences")
    index = keep_an_index(queries, vectors, dict(enumerate(sentences[held_out:], held_out)), options.device)
    time_beside_faiss(index, queries, vectors)
    measure_bits(queries, vectors, options.device)


if __name__ == "__main__":
    main()
