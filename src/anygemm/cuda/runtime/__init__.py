"""NVRTC, the disk cache, the driver and launches. Nothing here knows about products."""
