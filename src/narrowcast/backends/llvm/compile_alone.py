"""A script that compiles one module of bitcode, from standard input to standard output.

Two of LLVM 22's back ends get a process of their own. That for SPIR-V keeps the ids of labels in a
static table, by the address of their function, so a second module gets stale ids at random. That
for AMD ends the process on some valid IR. This script imports nothing of narrowcast, and takes a
tenth of a second. Its arguments are `assembly` or `object`, and the machine's options as JSON.
"""

import json
import sys

from llvmlite import binding

if __name__ == "__main__":
    _, form, options = sys.argv
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = binding.parse_bitcode(sys.stdin.buffer.read())
    machine = binding.Target.from_triple(module.triple).create_target_machine(**json.loads(options))
    is_text = form == "assembly"
    code = machine.emit_assembly(module).encode() if is_text else machine.emit_object(module)
    sys.stdout.buffer.write(code)
