"""The layers of neural networks, for every front end."""
