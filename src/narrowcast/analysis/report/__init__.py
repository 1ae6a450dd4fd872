"""What `verify` and `convert` found: as records, in words, and on a page."""
