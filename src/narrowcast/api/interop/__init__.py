"""Arrays to and from other libraries and files."""
