"""What all methods share: the split rows, their encodings and their embeddings."""
