"""What the model computes. transformer.py has the class, and layers.py its blocks."""
