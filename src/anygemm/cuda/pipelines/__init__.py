"""How tiles move. Each module lists, scores and configures the kernels of one pipeline."""
