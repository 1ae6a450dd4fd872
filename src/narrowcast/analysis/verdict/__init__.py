"""From samples to a verdict: one sample's two runs, their sum, and its causes."""
