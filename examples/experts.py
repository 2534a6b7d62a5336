"""Route tokens to experts, as a mixture-of-experts layer does, with nothing read back from the device.

Every step is queued on the current stream, so on a GPU the whole layer replays from one CUDA graph.
"""

import torch

import anygemm as ag

TOKENS, WIDTH, EXPERTS, CHOICES = 512, 256, 8, 2


def route(x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """For each token, the sum of `gate * x @ weights[expert]` over its chosen experts."""
    experts = chosen.flatten()  # One entry for each pair of a token and a choice.
    pairs = torch.arange(len(experts), device=x.device)

    # A counting sort. `ranks[e, p]` is how many pairs go to earlier experts, plus those up to p that go to e.
    is_mine = ag.ops.equal(torch.arange(len(weights), device=x.device)[:, None], experts)
    ranks = ag.ops.cumsum(is_mine.int()).reshape(is_mine.shape)
    offsets = ranks[:, -1]
    order = ag.ops.scatter_add(torch.zeros_like(pairs), ranks[experts, pairs] - 1, pairs)

    tokens = order // chosen.shape[1]
    results = ag.grouped_matmul(x[tokens], weights, offsets, out_format="float32")
    return ag.ops.scatter_add(torch.zeros_like(x, dtype=torch.float32), tokens, results * gates.flatten()[order, None])


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = torch.randn(TOKENS, WIDTH).to(device, torch.bfloat16)
    weights = (torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5).to(device, torch.bfloat16)
    gates, chosen = (each.to(device) for each in torch.randn(TOKENS, EXPERTS).softmax(dim=1).topk(CHOICES))

    y = route(x, weights, chosen, gates)  # The first call on a GPU compiles the kernels.
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # Capture would fail if anything waited for the GPU.
            y = route(x, weights, chosen, gates)
        graph.replay()

    every = x.cpu().double() @ weights.cpu().double()
    expected = (every[chosen.cpu(), torch.arange(TOKENS)[:, None]] * gates.cpu()[..., None]).sum(dim=1)
    torch.testing.assert_close(y.cpu().double(), expected, rtol=0, atol=1e-4)
    how = "replayed from a CUDA graph" if device == "cuda" else "on the CPU"
    print(f"Routed {TOKENS} tokens to {CHOICES} of {EXPERTS} experts each, {how}; the result matches a dense layer's")


if __name__ == "__main__":
    main()
