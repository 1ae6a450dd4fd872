"""Operations that only place elements: views, joins, indexing and fills."""
