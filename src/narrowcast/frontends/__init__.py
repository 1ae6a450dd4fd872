"""Models of other frameworks. Each folder gives a `Program`, and knows no analysis."""
