"""What bits mean: the format table, storage, and the encoder and decoder. NumPy only."""
