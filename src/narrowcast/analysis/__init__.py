"""What a program does in low precision, measured against its wide self."""
