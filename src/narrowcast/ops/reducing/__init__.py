"""Operations that combine many elements. They work wide, and round once."""
