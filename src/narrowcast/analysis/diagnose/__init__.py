"""Why a program fails, and what its samples cannot show.

`survey` measures every operation, and notes the `hazards` of range. `causes` tells those that do
damage from the others by `experiments`. `risks` and `positions` read the program instead.
"""
