"""What a traced function reads from outside its arguments, which must never be stale.

`mentions` finds the names that code uses, and `walk` follows them to all that the function can
reach. `watching` traces it, and learns from `watched` which writable arrays only go into the
program, so that they can become its arguments. `reads` keeps the outcome with the program, and
says at each call whether it still holds. `effects` is about what the function changes.
"""
