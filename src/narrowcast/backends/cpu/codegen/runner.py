"""The native runner, which steps through a program, and the workers that share its launches.

A hand-off through Python costs more than a small kernel, so a whole run happens here, without the
GIL. The chunks of a launch are dealt out in contiguous shares, and a thread that finishes its own
takes from the others. The caller never waits for a worker to wake: it withdraws an offer that was
not taken. A worker spins briefly between launches, then sleeps on a lock.

The pool serves one launch at a time. Another caller that finds it busy runs its launch alone.
"""

from enum import IntEnum

from narrowcast.backends.cpu.codegen.environment import default_float_environment
from narrowcast.backends.cpu.schedule.kernels import Frame
from narrowcast.backends.llvm.builder import Builder, Pointer, module_text
from narrowcast.backends.llvm.values import BYTE, I64, Like, Value
from narrowcast.targets import Target


class Opcode(IntEnum):
    """The first word of an instruction. Every instruction is `INSTRUCTION_WORDS` long."""

    HALT = 0
    LAUNCH = 1
    """Units, chunk, most threads, number of calls, address of their (kernel, arguments) pairs."""
    JUMP = 2
    """The instruction to go to."""
    JUMP_UNLESS = 3
    """The instruction to go to, and the arena offset of a bool."""


class Pool(IntEnum):
    """The words of the pool. A seat of `SEAT_WORDS` for each thread follows; the caller has 0."""

    BUSY = 0
    WORKERS = 1
    LAUNCH = 2
    FRAME = 3
    THREADS = 4
    ACQUIRE = 5
    """The address of `PyThread_acquire_lock`, which does not need the GIL."""
    RELEASE = 6


class Seat(IntEnum):
    STATE = 0
    LOCK = 1
    POOL = 2
    NUMBER = 3
    CURSOR = 8
    """The next chunk of this thread's share. It has a cache line to itself."""


INSTRUCTION_WORDS, SEAT_WORDS = 6, 16
_IDLE, _ASLEEP, _OFFERED, _WORKING = range(4)
JUMPS_AT_A_TIME = 64
"""A run then pauses, so that Python can act on Ctrl-C even in a loop that never ends."""
_SPINS = 8192
"""About 0.2 ms: longer than the gap between two launches of a run, and too short to notice."""


def runner_module(target: Target) -> str:
    """Exports `run(instructions, frame, pool)`, and `serve(seat)`, which never returns."""
    run_chunk = _emit_run_chunk(target)
    share = _emit_share(target, run_chunk)
    launch = _emit_launch(target, run_chunk, share)
    return module_text(
        run_chunk, share, launch, _emit_run(target, launch), _emit_serve(target, share)
    )


def lone_runner(target: Target) -> list[Builder]:
    """The functions of a runner that has no pool. The last is its `run`; no name is legal in C."""
    run_chunk, launch = _emit_run_chunk(target), Builder(target, "runner.launch", 3)
    _run_alone(launch, run_chunk)
    return [run_chunk, launch, _emit_run(target, launch, "runner.run")]


def _emit_run(target: Target, launch: Builder, name: str = "run") -> Builder:
    builder = Builder(target, name, 3)
    first, frame_address, pool = builder.parameters
    frame = builder.at(frame_address)
    counter, jumps = builder.variable(frame[Frame.RESUME]), builder.variable(0)

    def address() -> Value:
        return first + counter.get() * (8 * INSTRUCTION_WORDS)

    def is_unfinished() -> Value:
        return builder.at(address())[0].differs(Opcode.HALT) & _is_healthy(frame)

    def goes_on() -> Value:
        return is_unfinished() & (jumps.get() < JUMPS_AT_A_TIME)

    with default_float_environment(builder), builder.repeat_while(goes_on):
        here = address()
        opcode, operand = builder.at(here)[0], builder.at(here)[1]
        jumps.set(jumps.get() + opcode.equals(Opcode.JUMP).convert(I64))
        counter.set(opcode.equals(Opcode.JUMP).select(operand, counter.get() + 1))
        with builder.when(opcode.equals(Opcode.LAUNCH)):
            builder.invoke(launch, here, frame_address, pool)
        with builder.when(opcode.equals(Opcode.JUMP_UNLESS)):
            flag = builder.at(frame[Frame.ARENA] + builder.at(here)[2], BYTE).load()
            counter.set(flag.equals(0).select(operand, counter.get()))
    frame[Frame.RESUME] = is_unfinished().select(counter.get(), -1)
    return builder


def _emit_launch(target: Target, run_chunk: Builder, share: Builder) -> Builder:
    builder = Builder(target, "launch", 3)
    launch, frame, pool_address = builder.parameters
    pool, chunks = builder.at(pool_address), _chunks(builder.at(launch))
    threads = builder.at(launch)[3].minimum(builder.at(frame)[Frame.THREADS])
    threads = threads.minimum(pool[Pool.WORKERS] + 1)
    has_pool = builder.variable(threads > 1)
    with builder.when(threads > 1):
        has_pool.set((pool + Pool.BUSY).replace_if(0, 1))

    def together() -> None:
        pool[Pool.LAUNCH], pool[Pool.FRAME], pool[Pool.THREADS] = launch, frame, threads
        with builder.loop(0, threads) as number:
            _seat(pool, number)[Seat.CURSOR] = number * chunks // threads
        with builder.loop(1, threads) as number:
            seat = _seat(pool, number)
            with builder.when((seat + Seat.STATE).atomic("xchg", _OFFERED).equals(_ASLEEP)):
                builder.invoke(pool[Pool.RELEASE], seat[Seat.LOCK])
        builder.invoke(share, pool_address, 0)
        with builder.loop(1, threads) as number:
            state = _seat(pool, number) + Seat.STATE
            state.replace_if(_OFFERED, _IDLE)
            with builder.repeat_while(lambda: state.atomic_load().equals(_WORKING)):
                _pause(builder)
        (pool + Pool.BUSY).atomic("xchg", 0)

    builder.either(has_pool.get(), together, lambda: _run_alone(builder, run_chunk))
    return builder


def _run_alone(builder: Builder, run_chunk: Builder) -> None:
    launch, frame, _ = builder.parameters
    with builder.loop(0, _chunks(builder.at(launch))) as chunk:
        builder.invoke(run_chunk, launch, frame, 0, chunk)


def _emit_serve(target: Target, share: Builder) -> Builder:
    builder = Builder(target, "serve", 1)
    seat = builder.at(builder.parameters[0])
    state, spins = seat + Seat.STATE, builder.variable(_SPINS)
    with default_float_environment(builder), builder.repeat_while(lambda: spins.get() >= 0):
        spins.set(spins.get() + 1)
        _pause(builder)
        offered = state.atomic_load().equals(_OFFERED)
        with builder.when(offered), builder.when(state.replace_if(_OFFERED, _WORKING)):
            builder.invoke(share, seat[Seat.POOL], seat[Seat.NUMBER])
            state.atomic("xchg", _IDLE)
            spins.set(0)
        with builder.when(spins.get() > _SPINS), builder.when(state.replace_if(_IDLE, _ASLEEP)):
            builder.invoke(builder.at(seat[Seat.POOL])[Pool.ACQUIRE], seat[Seat.LOCK], 1)
            spins.set(0)
    return builder


def _emit_share(target: Target, run_chunk: Builder) -> Builder:
    """Work through one's own share of the pool's launch, then what is left of the others."""
    builder = Builder(target, "share", 2)
    pool, number = builder.at(builder.parameters[0]), builder.parameters[1]
    launch, frame, threads = pool[Pool.LAUNCH], pool[Pool.FRAME], pool[Pool.THREADS]
    chunks, chunk = _chunks(builder.at(launch)), builder.variable(0)
    with builder.loop(0, threads) as distance:
        owner = (number + distance) % threads
        cursor, end = _seat(pool, owner) + Seat.CURSOR, (owner + 1) * chunks // threads

        def claims_one() -> Value:
            chunk.set(cursor.atomic("add", 1))
            return chunk.get() < end

        with builder.repeat_while(claims_one):
            builder.invoke(run_chunk, launch, frame, number, chunk.get())
    return builder


def _emit_run_chunk(target: Target) -> Builder:
    builder = Builder(target, "runner.chunk", 4)
    launch_address, frame_address, number, chunk = builder.parameters
    launch, frame = builder.at(launch_address), builder.at(frame_address)
    begin = chunk * launch[2]
    end = (begin + launch[2]).minimum(launch[1])
    scratch = frame[Frame.SCRATCH] + number * frame[Frame.SCRATCH_BYTES]
    with builder.loop(0, launch[4]) as index, builder.when(_is_healthy(frame)):
        call = builder.at(launch[5]) + index * 2
        builder.invoke(call[0], call[1], frame_address, scratch, begin, end)
    return builder


def _chunks(launch: Pointer) -> Value:
    return (launch[1] - 1) // launch[2] + 1


def _seat(pool: Pointer, number: Like) -> Pointer:
    return pool + (pool.builder.word(number) + 1) * SEAT_WORDS


def _is_healthy(frame: Pointer) -> Value:
    return (frame + Frame.STATUS).atomic_load().equals(0)


def _pause(builder: Builder) -> None:
    if builder.target.control_register == "mxcsr":
        builder.perform("llvm.x86.sse2.pause")
    else:
        builder.perform("llvm.aarch64.isb", "i32 15")
