"""What plugs anygemm into transformers. Only these modules import it."""
