"""The public calls under autograd, `torch.compile` and JAX's transforms. `runtime/following.py` loads what it needs."""
