"""Graph-to-graph passes. A pass either preserves bits or is one that the user asked for."""
