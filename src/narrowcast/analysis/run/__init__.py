"""Running a program for analysis: its samples, and one source operation at a time."""
