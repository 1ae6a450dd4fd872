"""`verify(gradients=True)`: the verdict on a loss's gradients, and the loss scales that work."""
