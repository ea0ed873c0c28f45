"""Finds the passage that answers a question: an embedder makes a shortlist, and a reranker picks from it."""

from pathlib import Path

from paddle_infer import Engine

question = "When do I get my money back?"
passages = Path(__file__).with_name("passages.txt").read_text(encoding="utf-8").splitlines()

with Engine.from_pretrained("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    # This model's vectors have length 1, so their dot product is their cosine.
    cosines = embedder.embed(passages) @ embedder.embed(question)[0]
shortlist = [passages[index] for index in (-cosines).argsort()[:3]]

with Engine.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = reranker.rerank(question, shortlist)
print(shortlist[scores.argmax()])
