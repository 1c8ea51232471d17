"""Searching a corpus, with BM25 or a learned sparse retriever."""
