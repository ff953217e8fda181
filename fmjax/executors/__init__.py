"""The two ways to run a step or score rows: XLA on any device, and fused loops on the CPU."""
