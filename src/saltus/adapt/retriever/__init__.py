"""Training a sparse retriever."""
