"""What the model computes: its layers, its hook points and its forward pass."""
