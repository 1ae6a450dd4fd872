"""What a program rounds, and the program that rounds it."""
